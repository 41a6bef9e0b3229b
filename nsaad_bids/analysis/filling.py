"""Enantiomorphic lesion filling: replace a lesion with tissue from the other hemisphere."""

import numpy as np
from scipy import ndimage

from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.filters import apply_gaussian_filter, dilate_mask, smooth_to_resolution
from nsaad_bids.imaging.laterality import MIRROR
from nsaad_bids.imaging.transforms import IDENTITY, Transform, resample, sample_volume
from nsaad_bids.imaging.volume import Grid, Volume, get_bounding_box
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.registration.deformable import register_deformable
from nsaad_bids.registration.engines import DeformableConfig

# The fill has its full weight up to the faces of the mask's 1 mm voxels.
RIM_MM = 0.5
# The fill fades out between RIM_MM and this distance from the mask. No voxel further away changes.
BLEND_LIMIT_MM = 3.5
# The healthy tissue within this distance of the mask's bounding box drives the registration and the gain.
CONTEXT_MM = 14.0
WORKING_SPACING_MM = 2.0
# The coarse level absorbs midline shift and a widened ventricle; the fine level aligns the gyri at the seam.
MIRROR_REGISTRATION = DeformableConfig(
    (6.0, 4.0, 2.0), (8, 10, 16), update_sigma_voxels=1.5, field_sigma_voxels=0.55
)
# The gain corrects the bias field, not anatomy, so it is smooth.
GAIN_SIGMA_MM = 12.0
# Voxel pairs whose ratio is further than this factor from the median ratio are different tissues.
MAX_GAIN_DEVIATION = 1.2
# Where less than about this fraction of the neighbourhood is usable, the gain tends to its median.
GAIN_PRIOR_WEIGHT = 0.01
# These percentiles of a brain's intensities lie in grey and in white matter, whatever the atrophy.
MATCHED_PERCENTILES = (30, 90)


def fill_lesion(scan: Volume, mask: Volume, template_to_scan: Transform, atlas: Atlas) -> Volume:
    """Replace the voxels of a lesion with healthy-looking tissue.

    The scan is reflected in its mid-sagittal plane and registered deformably to its own healthy tissue
    around the lesion, with cost-function masking. The reflection's intensities are matched by a smooth gain
    and blended in. Where the reflection is lesioned too, or outside the field of view, the atlas's mean head
    is used instead.

    Parameters
    ----------
    scan : Volume
        The T1w image, shape (x, y, z), at any intensity scale.
    mask : Volume
        The boolean lesion mask on the grid of ``scan``.
    template_to_scan : Transform
        From the space of ``atlas`` to that of ``scan``.
    atlas : Atlas
        A symmetric atlas whose ``head`` has T1w contrast.

    Returns
    -------
    Volume
        float32, on the grid of ``scan``. Voxels over ``BLEND_LIMIT_MM`` from the mask keep their values.

    Raises
    ------
    ScanRefused
        If the mask leaves no healthy brain tissue.
    """
    filled = scan.with_data(scan.data.astype(np.float32))
    if not mask.data.any():
        return filled
    scan = scan.with_data(np.nan_to_num(filled.data, posinf=0, neginf=0))
    mask = mask.crop(get_bounding_box(mask.data, _count_voxels(BLEND_LIMIT_MM, mask.grid) + 1))
    distance_mm = ndimage.distance_transform_edt(~mask.data, mask.grid.spacing_mm).astype(np.float32)
    ramp = np.clip((BLEND_LIMIT_MM - distance_mm) / (BLEND_LIMIT_MM - RIM_MM), 0, 1)
    # Smoothstep, which leaves no intensity gradient discontinuity at either end of the blend.
    weight = mask.with_data(ramp * ramp * (3 - 2 * ramp))

    # Beyond the mask itself only brain is blended, so that the skull and a stripped background stay intact.
    in_brain = resample(atlas.to_volume(atlas.brain), mask.grid, template_to_scan.inverse).data
    blend = np.where(mask.data, 1, weight.data * in_brain)
    points_mm = mask.grid.to_world(np.argwhere(blend > 0))
    tissue = _synthesize_tissue(scan, weight, points_mm, template_to_scan, atlas)
    indices = tuple(np.rint(scan.grid.to_voxels(points_mm)).astype(int).T)
    filled.data[indices] = scan.data[indices] + blend[blend > 0] * (tissue - scan.data[indices])
    return filled


def _count_voxels(distance_mm: float, grid: Grid) -> np.ndarray:
    return np.ceil(distance_mm / grid.spacing_mm).astype(int)


def _synthesize_tissue(
    scan: Volume, damage: Volume, points_mm: np.ndarray, template_to_scan: Transform, atlas: Atlas
) -> np.ndarray:
    """Return healthy intensities at ``points_mm``, shape (n, 3). ``damage`` is the blending weight."""
    scan_to_template = template_to_scan.inverse
    context_box = scan.grid.get_enclosing_box(damage.grid.get_corners_mm(), CONTEXT_MM)
    grid = scan.grid.crop(context_box).with_spacing(WORKING_SPACING_MM)
    brain_mm = template_to_scan(atlas.grid.to_world(np.argwhere(atlas.brain)[::50]))
    head_box = scan.grid.get_enclosing_box(np.vstack([brain_mm, grid.get_corners_mm()]), CONTEXT_MM)
    scan = scan.crop(head_box)
    # The gain is a ratio, so the intensity of no signal must be zero.
    floor = float(np.percentile(scan.data[::4, ::4, ::4], 1))
    scan = scan.with_data(scan.data - floor)
    smoothed = smooth_to_resolution(scan, WORKING_SPACING_MM)

    fixed = resample(smoothed, grid)
    brain = resample(atlas.to_volume(atlas.brain), grid, scan_to_template).data > 0.5
    intact = resample(damage, grid).data < 0.5
    mirror = _register_mirror(smoothed, fixed, damage, dilate_mask(brain, 3) & intact, template_to_scan)
    usable = brain & intact & (resample(damage, grid, mirror).data < 0.5)
    source_mm = mirror(points_mm)
    gain = _estimate_gain(fixed, resample(smoothed, grid, mirror).data, usable)
    tissue = _sample_cubic(scan, source_mm) * sample_volume(gain, points_mm, fill=1)

    in_view = sample_volume(scan.with_data(np.ones_like(scan.data)), source_mm)
    # The outer part of the blend is healthy, and a better source than the atlas.
    atlas_weight = np.maximum(np.clip(3 * sample_volume(damage, source_mm) - 2, 0, 1), 1 - in_view)
    if atlas_weight.any():
        head = _match_atlas_intensities(smoothed, damage, template_to_scan, atlas)
        gain = _estimate_gain(fixed, resample(head, grid, scan_to_template).data, brain & intact)
        atlas_tissue = sample_volume(head, scan_to_template(points_mm)) * sample_volume(
            gain, points_mm, fill=1
        )
        tissue += atlas_weight * (atlas_tissue - tissue)
    return tissue.clip(0) + floor


def _register_mirror(
    scan: Volume, fixed: Volume, damage: Volume, mask: np.ndarray, template_to_scan: Transform
) -> Transform:
    """Return the transform from the points of ``fixed``, a part of ``scan``, to their homologues."""
    grid = fixed.grid
    # The warp to the template is unreliable inside a lesion, so only its affine part defines the reflection.
    initial = Transform(template_to_scan.affine @ MIRROR @ np.linalg.inv(template_to_scan.affine))
    moving = resample(scan, grid, initial, fill=np.nan).data
    mask = mask & np.isfinite(moving) & (resample(damage, grid, initial).data < 0.5)
    if not mask.any():
        return initial
    residual = register_deformable(
        fixed, fixed.with_data(np.nan_to_num(moving)), fixed.with_data(mask), IDENTITY, MIRROR_REGISTRATION
    )
    return Transform(initial.affine, residual.displacement)


def _estimate_gain(target: Volume, source: np.ndarray, mask: np.ndarray) -> Volume:
    """Return the smooth field that scales ``source`` to ``target``, from the brighter half of ``mask``."""
    mask = mask & (source > 0) & (target.data > 0)
    if not mask.any():
        return target.with_data(np.ones_like(source))
    mask &= (source >= np.median(source[mask])) & (target.data >= np.median(target.data[mask]))
    log_ratio = np.zeros_like(source)
    log_ratio[mask] = np.log(target.data[mask] / source[mask])
    median = float(np.median(log_ratio[mask])) if mask.any() else 0.0
    mask &= np.abs(log_ratio - median) < np.log(MAX_GAIN_DEVIATION)
    total, weight = apply_gaussian_filter(
        np.stack([(log_ratio - median) * mask, mask]), GAIN_SIGMA_MM / target.grid.spacing_mm
    )
    return target.with_data(np.exp(median + total / (weight + GAIN_PRIOR_WEIGHT)))


def _match_atlas_intensities(
    scan: Volume, damage: Volume, template_to_scan: Transform, atlas: Atlas
) -> Volume:
    """Return the atlas's head with the grey and white matter intensities of the scan's healthy brain."""
    warped = resample(scan, atlas.grid, template_to_scan, fill=np.nan).data
    healthy = atlas.brain & np.isfinite(warped) & (resample(damage, atlas.grid, template_to_scan).data < 0.5)
    if not healthy.any():
        raise ScanRefused("the lesion cannot be filled: the mask covers the whole brain")
    atlas_knots, scan_knots = (
        np.percentile(image[healthy], MATCHED_PERCENTILES) for image in (atlas.head, warped)
    )
    matched = np.interp(
        atlas.head, [0, *atlas_knots, 2 * atlas_knots[1]], [0, *scan_knots, 2 * scan_knots[1]]
    )
    return atlas.to_volume(matched.astype(np.float32))


def _sample_cubic(volume: Volume, points_mm: np.ndarray) -> np.ndarray:
    """Interpolate with cubic B-splines. Linear interpolation would leave the fill visibly smoother."""
    volume = volume.crop(volume.grid.get_enclosing_box(points_mm, 3 * volume.grid.spacing_mm.max()))
    if not volume.data.size:
        return np.zeros(len(points_mm), np.float32)
    return ndimage.map_coordinates(volume.data, volume.grid.to_voxels(points_mm).T, order=3, mode="mirror")
