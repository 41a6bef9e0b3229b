"""Move the boundary of each finding to the edge of its FLAIR hyperintensity."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from nsaad_bids.imaging.filters import apply_gaussian_filter, dilate_mask, erode_mask
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Volume, get_bounding_box

# The morphology runs on a subsampled grid, for speed.
COARSE_SPACING_MM, SMOOTHING_SIGMA_MM = 2.0, 1.0
# Normalized T1w intensities.
MAX_FLUID_INTENSITY, MIN_TISSUE_INTENSITY = 0.45, 0.55
STD_PER_MAD = 1.48
# A finding is refined only if this fraction of it is above this FLAIR z-score.
MIN_HYPERINTENSE_FRACTION, HYPERINTENSE_Z_SCORE = 0.1, 2.0
# The boundary is at this fraction of the median z-score of those voxels.
BOUNDARY_FRACTION = 0.4
# Lower limits of that threshold: inside the finding, where the T1w is evidence too, and from its edge to the
# growth limit, where cortex can be as bright as a faint lesion.
MIN_INTERIOR_Z_SCORE, MIN_GROWTH_Z_SCORES = 0.8, (1.5, 3.0)
# Growth is limited to the radius of a sphere of the finding's volume, and to this distance.
MAX_GROWTH_MM = 25.0
# The opening removes cortex, periventricular lining and thin bridges, and it separates sulci from cavities.
OPENING_RADIUS_MM = 3.0
CLOSING_RADIUS_MM = 4.0
# A cavity includes its partial-volume wall.
CAVITY_DILATION_MM = 5.0
# A finding with a larger fraction of cavity only grows, since FLAIR does not show the extent of tissue loss.
MAX_CAVITY_FRACTION = 0.25
# The least magnitude of the level set, so that interpolation preserves the coarse mask.
MIN_LEVEL_MAGNITUDE = 0.2


def refine_findings(
    labels: Volume, finding_count: int, t1w: Volume, contrasts: Mapping[str, Volume], coverage_mask: Volume
) -> Volume:
    """Return `labels` with labels 1 to `finding_count` grown and trimmed to the FLAIR, if there is one.

    All volumes share a grid. No label is created or removed. Higher labels do not change, nor do the voxels
    outside `coverage_mask` or where the FLAIR is zero.
    """
    if "FLAIR" not in contrasts or finding_count == 0:
        return labels
    flair, grid = contrasts["FLAIR"], labels.grid
    strides = np.maximum(np.rint(COARSE_SPACING_MM / grid.spacing_mm), 1).astype(int)
    subsampling = tuple(slice(None, None, stride) for stride in strides)
    coarse_labels = Volume(labels.data[subsampling].copy(), grid.affine @ np.diag([*strides, 1]))
    coarse_t1w, coarse_flair = (
        apply_gaussian_filter(image.data, SMOOTHING_SIGMA_MM / grid.spacing_mm)[subsampling].copy()
        for image in (t1w, flair)
    )
    valid_mask = coverage_mask.data & (flair.data > 0)
    coarse_valid_mask = valid_mask[subsampling]
    lesion_mask = (coarse_labels.data > 0) & (coarse_labels.data <= finding_count)
    healthy_mask = erode_mask(coarse_valid_mask, 1) & ~dilate_mask(lesion_mask, 2)
    z_scores = _compute_z_scores(coarse_flair, healthy_mask & (coarse_t1w > MIN_TISSUE_INTENSITY))
    if z_scores is None:
        return labels

    refined = labels.data.copy()
    for label in range(1, finding_count + 1):
        seed = coarse_labels.with_data(coarse_labels.data == label)
        if not seed.data.any():
            continue
        radius_mm = float(np.cbrt(750 / np.pi * np.count_nonzero(seed.data) * seed.grid.voxel_ml))
        growth_mm = min(radius_mm, MAX_GROWTH_MM)
        coarse_box = get_bounding_box(seed.data, np.ceil(growth_mm / seed.grid.spacing_mm).astype(int) + 2)
        level_set = _compute_level_set(
            seed.crop(coarse_box),
            z_scores[coarse_box],
            coarse_t1w[coarse_box],
            coarse_valid_mask[coarse_box],
            growth_mm,
        )
        if level_set is None:
            continue
        box = grid.get_enclosing_box(level_set.grid.get_corners_mm())
        box_labels = refined[box]
        is_editable = valid_mask[box] & ((box_labels == label) | (box_labels == 0))
        is_inside = resample(level_set, grid.crop(box), fill=-1).data > 0
        # An empty label would remove the finding.
        if (is_editable & is_inside).any():
            box_labels[is_editable] = label * is_inside[is_editable]
    return labels.with_data(refined)


def _compute_z_scores(image: np.ndarray, reference_mask: np.ndarray) -> np.ndarray | None:
    """Return robust z-scores, or None if `reference_mask` is empty or `image` is constant in it."""
    values = image[reference_mask]
    if values.size == 0:
        return None
    median = np.median(values)
    std = STD_PER_MAD * np.median(np.abs(values - median))
    return (image - median) / std if std > 0 else None


def _compute_level_set(
    seed: Volume, z_scores: np.ndarray, t1w: np.ndarray, valid_mask: np.ndarray, growth_mm: float
) -> Volume | None:
    """Return a volume that is positive in the refined finding, or None if `seed` is not hyperintense."""
    finding, spacing_mm = seed.data, seed.grid.spacing_mm
    voxel_count = np.count_nonzero(finding)
    lesion_z_scores = z_scores[finding & valid_mask & (z_scores > HYPERINTENSE_Z_SCORE)]
    if lesion_z_scores.size < MIN_HYPERINTENSE_FRACTION * voxel_count:
        return None
    distances_mm = ndimage.distance_transform_edt(~finding, spacing_mm)
    min_thresholds = np.where(
        finding, MIN_INTERIOR_Z_SCORE, np.interp(distances_mm, (0, growth_mm), MIN_GROWTH_Z_SCORES)
    )
    margins = z_scores / np.maximum(min_thresholds, BOUNDARY_FRACTION * np.median(lesion_z_scores)) - 1
    is_hyperintense = (margins > 0) & valid_mask & (distances_mm <= growth_mm)

    opening_ball = _build_ball(OPENING_RADIUS_MM, spacing_mm)
    eroded = ndimage.binary_erosion(is_hyperintense, opening_ball)
    core = ndimage.binary_propagation(eroded & finding, mask=eroded)
    if not core.any():
        return None
    grown = ndimage.binary_dilation(ndimage.binary_dilation(core, opening_ball), mask=is_hyperintense)

    fluid = ndimage.binary_erosion(finding & (t1w < MAX_FLUID_INTENSITY), opening_ball)
    cavity = finding & ndimage.binary_dilation(fluid, _build_ball(CAVITY_DILATION_MM, spacing_mm))
    is_cavitated = np.count_nonzero(cavity) > MAX_CAVITY_FRACTION * voxel_count
    mask = grown | (finding if is_cavitated else cavity | (finding & ~valid_mask))
    # Necrosis and hemorrhage can have any intensity, and their hyperintense rim can have gaps.
    closed = ndimage.binary_closing(mask, _build_ball(CLOSING_RADIUS_MM, spacing_mm))
    mask = ndimage.binary_fill_holes(mask | (finding & ndimage.binary_fill_holes(mask | closed)))

    # Where the threshold sets the boundary, the margins locate it between the coarse voxels.
    magnitudes = np.where(mask == (margins > 0), np.abs(margins).clip(MIN_LEVEL_MAGNITUDE, 1), 1)
    return seed.with_data(np.where(mask, magnitudes, -magnitudes).astype(np.float32))


def _build_ball(radius_mm: float, spacing_mm: np.ndarray) -> np.ndarray:
    """Return a spherical structuring element."""
    # The tolerance absorbs the rounding of a header's voxel size.
    radii = (radius_mm + 0.01) / spacing_mm
    extents = radii.astype(int)
    offsets = np.moveaxis(np.indices(tuple(2 * extents + 1)), 0, -1) - extents
    return np.linalg.norm(offsets / radii, axis=-1) <= 1
