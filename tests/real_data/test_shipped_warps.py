import nibabel as nb
import numpy as np
import pytest

from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.transforms import sample_volume
from nsaad_bids.preprocessing.spaces import load_standard_grid, load_warp


@pytest.mark.parametrize("space", STANDARD_SPACES)
def test_shipped_warp_aligns_templates(real_data, space):
    path = real_data.parent / f"template/tpl-{space}_desc-brain_T1w.nii.gz"
    image, grid = nb.load(path), load_standard_grid(space)
    assert grid.shape == image.shape and np.array_equal(grid.affine, image.affine)
    fixed = read_image(path).volume
    moving = read_image(path.with_name("tpl-MNI152NLin2009cSym_T1w.nii.gz")).volume
    points_mm = fixed.grid.to_world(np.argwhere(fixed.data > 0)[::13])
    by_header, by_warp = (
        np.corrcoef(sample_volume(fixed, points_mm), sample_volume(moving, targets_mm))[0, 1]
        for targets_mm in (points_mm, load_warp(space)(points_mm))
    )
    assert by_warp > max(by_header + 0.03, 0.85)
