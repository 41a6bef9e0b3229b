import heapq

import numpy as np
import pytest
from scipy import ndimage

from nsaad_bids.normative.symmisf import run_symmisf, sample_grid_seeds

STEPS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])


def compute_reference_forest(bands, mask, seeds):
    labels = np.zeros(mask.shape, int)
    queue = [(0.0, tuple(seed), label) for label, seed in enumerate(seeds, start=1)]
    heapq.heapify(queue)
    while queue:
        cost, voxel, label = heapq.heappop(queue)
        if labels[voxel]:
            continue
        labels[voxel] = label
        for other in map(tuple, voxel + STEPS):
            if min(other) >= 0 and np.all(np.less(other, mask.shape)) and mask[other] and not labels[other]:
                distance = np.linalg.norm(bands[:, *other] - bands[:, *seeds[label - 1]])
                heapq.heappush(queue, (cost + (0.08 * distance) ** 3 + 1, other, label))
    return labels


def update_reference_seeds(bands, labels, seeds):
    new_seeds = seeds.copy()
    for n, seed in enumerate(seeds):
        voxels = np.argwhere(labels == n + 1)
        features = bands[:, *voxels.T].T
        best = np.linalg.norm(features - features.mean(axis=0), axis=1).argmin()
        distances = np.linalg.norm(features - bands[:, *seed], axis=1), np.linalg.norm(voxels - seed, axis=1)
        if any(distance[best] > np.sqrt(distance.mean()) for distance in distances):
            new_seeds[n] = voxels[best]
    return new_seeds


@pytest.mark.parametrize("iteration_count", [1, 3])
@pytest.mark.parametrize(("seed", "spread"), [(0, 15), (1, 200), (2, 4095)])
def test_symmisf_matches_reference_dijkstra(seed, spread, iteration_count):
    rng = np.random.default_rng(seed)
    bands = rng.uniform(0, spread, (2, 9, 11, 10)).astype(np.float32).astype(float)
    mask = rng.random(bands.shape[1:]) < 0.7
    mask[0] = False
    seeds = initial_seeds = rng.permutation(np.argwhere(mask))[:6]
    for _ in range(iteration_count):
        expected = compute_reference_forest(bands, mask, seeds)
        seeds = update_reference_seeds(bands, expected, seeds)
    np.testing.assert_array_equal(run_symmisf(bands, mask, initial_seeds, iteration_count), expected)


@pytest.mark.parametrize("band", [0, 1])
def test_supervoxel_follows_edge_in_either_band(band):
    sphere = np.linalg.norm(np.indices((24, 24, 24)) - 10, axis=0) < 5
    bands = np.random.default_rng(0).normal(3000, 30, (2, *sphere.shape))
    bands[band, sphere] -= 1500
    seeds = np.vstack([[10, 10, 10], sample_grid_seeds(~sphere, 8)])
    labels = run_symmisf(bands, np.ones_like(sphere), seeds, 10)
    np.testing.assert_array_equal(labels == 1, sphere)
    assert all(ndimage.label(labels == label)[1] == 1 for label in range(1, len(seeds) + 1))


@pytest.mark.parametrize("spacing_mm", [(2, 2, 2), (1, 1, 3)])
def test_grid_seeds_are_evenly_spaced_and_near_requested_count(spacing_mm):
    points = np.moveaxis(np.indices(np.floor_divide(120, spacing_mm)), 0, -1) * spacing_mm
    mask = np.linalg.norm((points - 60) / (35, 58, 45), axis=-1) < 1
    seeds = sample_grid_seeds(mask, 100, np.array(spacing_mm))
    assert abs(len(seeds) - 100) <= 8
    assert mask[*seeds.T].all()
    gaps_mm = [np.diff(np.unique(axis)).mean() for axis in (seeds * spacing_mm).T]
    assert np.ptp(gaps_mm) < 1.5
