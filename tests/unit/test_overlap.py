import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nsaad_bids.analysis.output_spaces import OutputSpace
from nsaad_bids.cohort.overlap import OverlapMap
from nsaad_bids.imaging.nifti import read_image, to_nifti
from nsaad_bids.imaging.volume import Grid, Volume

GRID = Grid((3, 4, 5), np.eye(4))


@given(st.integers(0, 10**6), st.lists(st.integers(1, 3), min_size=1, max_size=4))
def test_each_subject_counts_once_where_any_scan_was_examined(seed, scan_counts):
    rng, space = np.random.default_rng(seed), OutputSpace("Test", GRID)
    overlap = OverlapMap(space)
    lesioned, examined = np.zeros((2, *GRID.shape), int)
    for subject, scan_count in enumerate(scan_counts):
        coverage = rng.random((scan_count, *GRID.shape)) < 0.6
        masks = coverage & (rng.random(coverage.shape) < 0.4)
        for mask, scan_coverage in zip(masks, coverage, strict=True):
            overlap.add_scan(str(subject), np.flatnonzero(mask), space, np.flatnonzero(~scan_coverage))
        lesioned += masks.any(axis=0)
        examined += coverage.any(axis=0)
    assert np.array_equal(overlap.lesion_counts.data, lesioned)
    assert np.array_equal(overlap.examined_counts.data, examined)
    assert np.allclose(overlap.fractions.data * examined, lesioned)


@given(st.permutations(range(3)), st.lists(st.sampled_from([-1, 1]), min_size=3, max_size=3))
def test_mask_file_round_trips_in_any_voxel_order(tmp_path_factory, axes, directions):
    mask = Volume(np.random.default_rng(0).random(GRID.shape) < 0.3, GRID.affine)
    reference = read_image(to_nifti(mask).as_reoriented(np.column_stack([axes, directions])))
    space, path = (
        OutputSpace("Test", GRID, reference=reference),
        tmp_path_factory.getbasetemp() / "mask.nii.gz",
    )
    space.to_image(mask).to_filename(path)
    assert np.array_equal(np.sort(space.read_voxels(path)), np.flatnonzero(mask.data))
