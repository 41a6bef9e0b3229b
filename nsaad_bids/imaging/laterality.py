"""Laterality is defined in this module only: in RAS+ space, the subject's right is +x."""

import numpy as np

from nsaad_bids.imaging.volume import Grid

MIRROR = np.diag([-1.0, 1, 1, 1])
"""Reflects template millimeters about the mid-sagittal plane."""

# A finding is bilateral unless one hemisphere contains this fraction of it.
UNILATERAL_FRACTION = 0.85


def get_laterality(points_template_mm: np.ndarray) -> str:
    """Return ``left``, ``right`` or ``both`` for points of shape (n, 3)."""
    x = points_template_mm[:, 0]
    if np.mean(x < 0) >= UNILATERAL_FRACTION:
        return "left"
    return "right" if np.mean(x > 0) >= UNILATERAL_FRACTION else "both"


def get_right_half_mask(template_grid: Grid) -> np.ndarray:
    """Return the mask of the voxels on or right of the midline."""
    *steps, origin = template_grid.affine[0]
    indices = np.indices(template_grid.shape, sparse=True)
    return origin + sum(step * index for step, index in zip(steps, indices, strict=True)) >= 0


def flip_left_right(data: np.ndarray) -> np.ndarray:
    """Swap left and right in an array on a RAS grid that is centered on the midline, such as the atlas's."""
    return data[..., ::-1, :, :]
