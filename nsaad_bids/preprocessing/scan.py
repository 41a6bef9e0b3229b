"""The records that the two stages of preprocessing return."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nsaad_bids.imaging.transforms import Transform, resample, sample_voxels
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.networks.encoding import CSF_INTENSITY, GM_INTENSITY, WM_INTENSITY, Label
from nsaad_bids.preprocessing.anatomy import Anatomy
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.intensity import normalize_intensities
from nsaad_bids.preprocessing.quality import Quality

# The tissue network's preference for WM over GM shifts a voxel's intensity by up to this much. It settles
# the deep nuclei, whose intensity lies between the two.
TISSUE_PRIOR_WEIGHT = 0.12
BIAS_SPACING_MM = 6.0


@dataclass(frozen=True, eq=False, kw_only=True)
class AlignedScan:
    """A segmented and affinely registered scan."""

    uncorrected: Volume
    """The sanitized scan, cropped to a box around the brain."""
    intracranial_mask: Volume
    """On the grid of `uncorrected`. It includes cavities."""
    brain: Volume
    """The anatomy's image, zero outside the intracranial cavity, at about 2 mm."""
    anatomy: Anatomy
    affine: Transform
    """From the atlas to the scan."""
    unexamined: Volume
    """The anatomy's unusable voxels and their mirror images, at about 2 mm."""
    contrasts: Mapping[str, Volume] = field(default_factory=dict)
    """FLAIR and T2w by suffix, on the grid of `uncorrected`: WM is 1, and the extracranial voxels are 0."""
    contrast_warnings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class PreprocessedScan(AlignedScan):
    """An aligned scan with its final registration and its quality metrics."""

    template_to_scan: Transform
    bias: Volume
    """On the atlas grid: the bias field that remains in `brain`."""
    tissue_intensities: tuple[float, float, float]
    """Of CSF, GM and WM, after bias correction."""
    warped: Volume
    """`brain` on the atlas grid, bias-corrected and normalized."""
    covered: np.ndarray
    """On the atlas grid: the brain voxels that the scan shows, and whose mirror it shows too."""
    valid_mask: np.ndarray
    """`covered`, less what skull stripping has removed on both sides."""
    quality: Quality

    def with_transform(self, template_to_scan: Transform) -> PreprocessedScan:
        """Return the same scan under another registration."""
        corrected = resample(self.brain, self.warped.grid, template_to_scan).data / self.bias.data
        warped = self.warped.with_data(normalize_intensities(corrected, self.tissue_intensities))
        return replace(self, template_to_scan=template_to_scan, warped=warped)

    @cached_property
    def native(self) -> Volume:
        """`uncorrected` after bias correction and intensity normalization."""
        grid = self.uncorrected.grid
        # Padded, so that it covers the edge of the box.
        coarse = grid.with_spacing(BIAS_SPACING_MM).pad(1)
        bias = resample(self.bias, coarse, self.template_to_scan.inverse, fill=float(self.bias.data.mean()))
        bias.data[...] *= resample(self.anatomy.bias, coarse, fill=1).data
        corrected = self.uncorrected.data / resample(bias, grid).data
        return self.uncorrected.with_data(normalize_intensities(corrected, self.tissue_intensities))

    def to_native(self, data: np.ndarray, *, nearest: bool = False, fill: float = 0.0) -> Volume:
        """Resample an array from the atlas grid to the box."""
        return self.uncorrected.with_data(sample_voxels(data, self.atlas_voxels, nearest=nearest, fill=fill))

    @cached_property
    def atlas_voxels(self) -> np.ndarray:
        """The coordinates of each voxel of the box on the atlas grid, with shape (3, x, y, z)."""
        return self.template_to_scan.inverse.map_grid(self.uncorrected.grid, self.warped.grid)


def compute_coverage_mask(scan: AlignedScan) -> Volume:
    """Return the intracranial voxels of the box that are examined."""
    mask = scan.intracranial_mask
    if not scan.unexamined.data.any():
        return mask
    return mask.with_data(mask.data & ~resample(scan.unexamined, mask.grid, nearest=True).data)


def classify_tissues(scan: PreprocessedScan) -> Volume:
    """Return uint8 labels of CSF, ventricles, GM and WM on the box, as in `Label`.

    The ventricles are the tissue network's. The other boundaries follow the scan's own intensities, at its
    own resolution.
    """
    probabilities, image = scan.anatomy.probabilities, scan.native.data
    priors = np.stack([probabilities[Label.VENTRICLE], probabilities[Label.WM] - probabilities[Label.GM]])
    ventricles, wm_preference = resample(scan.anatomy.to_volume(priors), scan.native.grid).data
    labels = np.full(image.shape, Label.CSF, np.uint8)
    labels[image > (CSF_INTENSITY + GM_INTENSITY) / 2] = Label.GM
    labels[image + TISSUE_PRIOR_WEIGHT * wm_preference > (GM_INTENSITY + WM_INTENSITY) / 2] = Label.WM
    labels[ventricles > 0.45] = Label.VENTRICLE
    return scan.native.with_data(labels * scan.intracranial_mask.data)


def warp_structures(preprocessed: PreprocessedScan, atlas: Atlas) -> Volume:
    """Return the atlas's structure labels (uint8) in native space."""
    return preprocessed.to_native(atlas.structure_labels, nearest=True)
