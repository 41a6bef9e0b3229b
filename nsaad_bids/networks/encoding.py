"""The grids, input channels and output channels of the shipped networks.

The trainer imports this module under Python 3.12. ``xp`` is the array namespace: numpy or torch.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

# Tissue intensities after normalization.
CSF_INTENSITY, GM_INTENSITY, WM_INTENSITY = 0.25, 0.68, 1.0
# Air, bone, stripped voxels and CSF all map to this, so that skull-stripping does not show.
MIN_T1W_INTENSITY = 0.3
MAX_T1W_INTENSITY = 1.6
# FLAIR and T2w, as multiples of their white-matter intensity.
CONTRASTS = ("FLAIR", "T2w")
MAX_CONTRAST_INTENSITY = (2.5, 4.0)
LOCALIZER_SPACING_MM = 4.0
# The unit of the localizer's coordinate outputs.
COORDINATE_UNIT_MM = 50.0


class NetworkGrid(NamedTuple):
    """An axis-aligned grid in template space, symmetric about the midline."""

    shape: tuple[int, int, int]
    spacing_mm: float
    center_mm: tuple[float, float, float] = (0.0, -17.0, 7.0)

    @property
    def affine(self) -> np.ndarray:
        affine = np.diag([*[self.spacing_mm] * 3, 1.0])
        affine[:3, 3] = self.center_mm - self.spacing_mm * (np.array(self.shape) - 1) / 2
        return affine


TISSUE_GRID = NetworkGrid((96, 112, 96), 2.0)
# The template is about 10% larger than a typical head, so these voxels measure about 1.1 mm in the scan.
LESION_GRID = NetworkGrid((128, 160, 144), 1.25)


class Label(IntEnum):
    """The tissue network's first outputs, which share a softmax."""

    BACKGROUND = 0
    CSF = 1
    VENTRICLE = 2
    GM = 3
    WM = 4
    LESION = 5


class TissueOutput(IntEnum):
    """The tissue network's other outputs. All but the first are logits."""

    LOG_BIAS = 6
    UNUSABLE = 7
    MOTION = 8
    OTHER_CONTRAST = 9


class LocalizerOutput(IntEnum):
    """Channels 0 to 2 are template coordinates. These are logits."""

    INTRACRANIAL = 3
    MISORIENTED = 4


class LesionOutput(IntEnum):
    LESION = 0
    WMH = 1


def encode_anatomy_inputs(image: Any, xp: Any = np) -> Any:
    """Encode a sanitized scan of shape (x, y, z). The logarithm makes a bias field additive."""
    return xp.log(image + 0.05)[..., None] + 1


def encode_lesion_inputs(t1w: Any, atlas_brain: Any, flair: Any, t2w: Any, xp: Any = np) -> Any:
    """Stack normalized images on ``LESION_GRID``. Each is zero outside the skull, or where it is absent."""
    scan, prior = (
        3 * (image.clip(MIN_T1W_INTENSITY, MAX_T1W_INTENSITY) - MIN_T1W_INTENSITY)
        for image in (t1w, atlas_brain)
    )
    flair, t2w = (image.clip(0, top) for image, top in zip((flair, t2w), MAX_CONTRAST_INTENSITY, strict=True))
    return xp.stack([scan, xp.flip(scan, (0,)), prior, 1.5 * flair, t2w], -1)
