"""FLAIR refinement of findings, on synthetic spheres."""

import numpy as np
import pytest

from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.calibrated.contrast_refinement import refine_findings

SHAPE = (80, 64, 64)
X, Y, Z = np.indices(SHAPE)


def build_sphere(radius_mm, center_x=30):
    return (X - center_x) ** 2 + (Y - 32) ** 2 + (Z - 32) ** 2 <= radius_mm**2


def build_flair(hyperintense_mask):
    return np.random.default_rng(0).normal(1, 0.3, SHAPE).clip(0.1) + hyperintense_mask


def to_volume(data, dtype):
    return Volume(np.broadcast_to(data, SHAPE).astype(dtype), np.eye(4))


def refine_labels(labels, flair, t1w=1.0, coverage_mask=True, finding_count=1, suffix="FLAIR"):
    return refine_findings(
        to_volume(labels, np.uint16),
        finding_count,
        to_volume(t1w, np.float32),
        {suffix: to_volume(flair, np.float32)},
        to_volume(coverage_mask, bool),
    ).data


@pytest.mark.parametrize("finding_radius_mm", [10, 19], ids=["growth", "trimming"])
def test_boundary_moves_to_the_edge_of_the_hyperintensity(finding_radius_mm):
    refined = refine_labels(build_sphere(finding_radius_mm), build_flair(build_sphere(14)))
    assert refined[build_sphere(12)].all()
    assert not refined[~build_sphere(17)].any()


@pytest.mark.parametrize("has_bridge", [False, True])
def test_growth_excludes_a_disconnected_or_thinly_connected_region(has_bridge):
    other_region = build_sphere(8, center_x=58)
    bridge = has_bridge & (Y == 32) & (Z == 32)
    refined = refine_labels(build_sphere(14), build_flair(build_sphere(14) | other_region | bridge))
    assert not refined[other_region].any()


def test_growth_is_limited_to_the_radius_of_the_finding():
    refined = refine_labels(build_sphere(6), build_flair(build_sphere(22)))
    assert refined[build_sphere(9)].all()
    assert not refined[~build_sphere(14)].any()


def test_enclosed_hypointense_core_is_kept():
    core = build_sphere(7)
    assert refine_labels(build_sphere(14), np.where(core, 0.2, build_flair(build_sphere(16))))[core].all()


def test_cavity_without_a_complete_rim_is_kept():
    finding = build_sphere(14)
    cavity, gliosis = finding & (X < 32), build_sphere(18) & (X >= 32)
    refined = refine_labels(finding, np.where(cavity, 0.2, build_flair(gliosis)), np.where(cavity, 0.25, 1))
    assert refined[build_sphere(12)].all()
    assert refined[build_sphere(16) & (X >= 36)].all()


@pytest.mark.parametrize("missing_input", ["flair", "coverage"])
def test_voxels_without_data_are_unchanged(missing_input):
    finding, flair, has_data = build_sphere(10), build_flair(build_sphere(15)), Z < 36
    if missing_input == "flair":
        refined = refine_labels(finding, flair * has_data)
    else:
        refined = refine_labels(finding, flair, coverage_mask=has_data)
    np.testing.assert_array_equal(refined[~has_data], finding[~has_data])
    assert refined.sum() > finding.sum()


def test_candidates_are_unchanged():
    labels = np.where(build_sphere(3, center_x=42), 2, build_sphere(9))
    np.testing.assert_array_equal(refine_labels(labels, build_flair(build_sphere(16))) == 2, labels == 2)


@pytest.mark.parametrize(
    "overrides",
    [{"suffix": "T2w"}, {"finding_count": 0}, {"flair": build_flair(False)}, {"flair": 0.0}],
    ids=["no_flair", "no_finding", "normal_flair", "empty_flair"],
)
def test_labels_are_unchanged_without_a_hyperintense_finding(overrides):
    labels = build_sphere(10)
    arguments = {"flair": build_flair(build_sphere(14))} | overrides
    np.testing.assert_array_equal(refine_labels(labels, **arguments), labels)
