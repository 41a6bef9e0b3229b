"""SymmISF: supervoxels that follow the edges of a hemisphere and of its mirror image at once.

An iterative spanning forest (Vargas-Muñoz et al. 2019) on two bands, as in Martins et al. 2019.
"""

import numpy as np

from nsaad_bids.imaging.threads import jit_kernel
from nsaad_bids.imaging.volume import get_bounding_box

# The paper's weight of intensity against compactness, for bands on 0..4095. Its exponent is 3.
ALPHA = 0.08
# A queue entry is one integer: the integer part of a path's cost, then this many bits of voxel index.
INDEX_BITS = 30
MAX_COST = 2.0 ** (62 - INDEX_BITS)
EMPTY = np.iinfo(np.int64).max


def run_symmisf(bands: np.ndarray, mask: np.ndarray, seeds: np.ndarray, max_iterations: int) -> np.ndarray:
    """Partition a mask into supervoxels.

    Parameters
    ----------
    bands : ndarray, shape (2, x, y, z)
        The two intensity bands, in the range 0 to 4095.
    mask : ndarray of bool, shape (x, y, z)
    seeds : ndarray of int, shape (n, 3)
        Distinct voxels of the mask.
    max_iterations : int
        The maximum seed_index of spanning forests, with a seed update between them.

    Returns
    -------
    ndarray of uint16, shape (x, y, z)
        n + 1 in the supervoxel of ``seeds[n]``, and 0 in voxels that are connected to no seed.
    """
    box = get_bounding_box(mask)
    # One voxel of padding makes bounds checks in the kernels unnecessary.
    padded_mask = np.pad(mask[box], 1)
    features = np.zeros((*padded_mask.shape, 2), np.float32)
    features[1:-1, 1:-1, 1:-1] = np.moveaxis(bands[(slice(None), *box)], 0, -1)
    features = features.reshape(-1, 2)
    roots = np.ravel_multi_index(
        tuple((seeds - [axis_slice.start - 1 for axis_slice in box]).T), padded_mask.shape
    )
    labels = _compute_spanning_forest(features, padded_mask, roots)
    for _ in range(max_iterations - 1):
        new_roots = _update_seeds(features, labels, roots)
        if np.array_equal(new_roots, roots):
            break
        roots = new_roots
        labels = _compute_spanning_forest(features, padded_mask, roots)
    out = np.zeros(mask.shape, np.uint16)
    out[box] = labels[1:-1, 1:-1, 1:-1]
    return out


def sample_grid_seeds(mask: np.ndarray, count: int, spacing_mm: float | np.ndarray = 1.0) -> np.ndarray:
    """Return the mask's voxels on the cubic lattice that has closest to `count` of them, shape (n, 3)."""
    box = get_bounding_box(mask)
    spacing = np.broadcast_to(spacing_mm, 3)
    even_step_mm = (np.count_nonzero(mask) * spacing.prod() / count) ** (1 / 3)

    def sample_lattice(step_mm: float) -> np.ndarray:
        axes = [
            _get_centered_positions(axis_slice, step)
            for axis_slice, step in zip(box, step_mm / spacing, strict=True)
        ]
        points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3)
        return points[mask[tuple(points.T)]]

    lattices = map(sample_lattice, even_step_mm * np.linspace(0.8, 1.2, 41))
    return min(lattices, key=lambda seeds: abs(len(seeds) - count))


def _get_centered_positions(axis_slice: slice, step: float) -> np.ndarray:
    steps = (axis_slice.stop - 1 - axis_slice.start) // step
    positions = (axis_slice.start + axis_slice.stop - 1) / 2 + (np.arange(steps + 1) - steps / 2) * step
    return np.unique(np.rint(positions).astype(int))


@jit_kernel
def _push_heap(heap: np.ndarray, index: int, entry: int) -> None:
    """Insert `entry` at the vacant `index` of a 4-ary min-heap, and sift it up."""
    while index > 0 and heap[(index - 1) >> 2] > entry:
        heap[index] = heap[(index - 1) >> 2]
        index = (index - 1) >> 2
    heap[index] = entry


@jit_kernel
def _pop_heap(heap: np.ndarray, size: int) -> int:
    """Remove and return the minimum, leaving `size` entries. The sift-down is branchless."""
    minimum, last = heap[0], heap[size]
    heap[size] = EMPTY
    index = 0
    while 4 * index + 1 < size:
        first = 4 * index + 1
        a, b, c, d = heap[first], heap[first + 1], heap[first + 2], heap[first + 3]
        ab, cd = min(a, b), min(c, d)
        heap[index] = min(ab, cd)
        index = first + (2 + (d < c)) * (cd < ab) + (b < a) * (cd >= ab)
    if size:
        _push_heap(heap, index, last)
    return minimum


@jit_kernel
def _compute_spanning_forest(features: np.ndarray, padded_mask: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Dijkstra's algorithm from all seeds at once, over 6-connected paths.

    Every step costs at minimum 1, so ordering the queue by the integer part of the cost is exact.
    """
    _, size_y, size_z = padded_mask.shape
    steps = (-1, 1, -size_z, size_z, -size_y * size_z, size_y * size_z)
    costs = np.where(padded_mask.ravel(), np.inf, -1.0)
    labels = np.zeros(padded_mask.size, np.uint16)
    # A voxel is queued at most once by each neighbor. Untouched pages use no memory.
    heap = np.empty(6 * padded_mask.size, np.int64)
    size = 0
    for seed_index, root in enumerate(roots):
        costs[root], labels[root] = 0, seed_index + 1
        _push_heap(heap, size, root)
        size += 1
    # The slots just past the end stay empty, so that every node has four children to compare.
    heap[size : size + 4] = EMPTY
    while size:
        size -= 1
        voxel = _pop_heap(heap, size) & ((1 << INDEX_BITS) - 1)
        cost, label = costs[voxel], labels[voxel]
        costs[voxel] = -1
        if cost < 0:
            continue
        root = roots[label - 1]
        for step in steps:
            other = voxel + step
            if costs[other] <= cost + 1:
                continue
            path_cost = cost + 1 + (ALPHA * _compute_feature_distance(features, other, root)) ** 3
            if path_cost < costs[other]:
                costs[other], labels[other] = path_cost, label
                heap[size + 4] = EMPTY
                _push_heap(heap, size, (int(min(path_cost, MAX_COST)) << INDEX_BITS) | other)
                size += 1
    return labels.reshape(padded_mask.shape)


@jit_kernel
def _compute_feature_distance(features: np.ndarray, voxel: int, other: int) -> float:
    first = np.float64(features[voxel, 0]) - features[other, 0]
    second = np.float64(features[voxel, 1]) - features[other, 1]
    return np.sqrt(first * first + second * second)


@jit_kernel
def _compute_voxel_distance(voxel: int, other: int, size_y: int, size_z: int) -> float:
    x = voxel // (size_y * size_z) - other // (size_y * size_z)
    y = voxel // size_z % size_y - other // size_z % size_y
    z = voxel % size_z - other % size_z
    return np.sqrt(x * x + y * y + z * z)


@jit_kernel
def _update_seeds(features: np.ndarray, labels: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Move each seed to the voxel closest to its supervoxel's mean feature, unless the move is small."""
    _, size_y, size_z = labels.shape
    flat_labels = labels.ravel()
    sums = np.zeros((len(roots), 5))
    for voxel, label in enumerate(flat_labels):
        if label:
            n = label - 1
            sums[n, 0] += 1
            sums[n, 1] += features[voxel, 0]
            sums[n, 2] += features[voxel, 1]
            sums[n, 3] += _compute_feature_distance(features, voxel, roots[n])
            sums[n, 4] += _compute_voxel_distance(voxel, roots[n], size_y, size_z)
    new_roots = roots.copy()
    min_distances = np.full(len(roots), np.inf)
    for voxel, label in enumerate(flat_labels):
        if label:
            n = label - 1
            first = features[voxel, 0] - sums[n, 1] / sums[n, 0]
            second = features[voxel, 1] - sums[n, 2] / sums[n, 0]
            if first * first + second * second < min_distances[n]:
                min_distances[n], new_roots[n] = first * first + second * second, voxel
    for n, root in enumerate(roots):
        exceeds_feature_distance = (
            _compute_feature_distance(features, new_roots[n], root) ** 2 > sums[n, 3] / sums[n, 0]
        )
        exceeds_spatial_distance = (
            _compute_voxel_distance(new_roots[n], root, size_y, size_z) ** 2 > sums[n, 4] / sums[n, 0]
        )
        if not (exceeds_feature_distance or exceeds_spatial_distance):
            new_roots[n] = root
    return new_roots
