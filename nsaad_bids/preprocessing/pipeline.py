"""The preprocessing of every scan, in two one-way stages: `align_scan`, then `warp_scan`."""

from dataclasses import replace

import numpy as np

from nsaad_bids.imaging.filters import dilate_mask, downsample_volume, erode_mask, smooth_to_resolution
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import Volume, get_bounding_box
from nsaad_bids.networks.encoding import TISSUE_GRID
from nsaad_bids.preprocessing import alignment, quality
from nsaad_bids.preprocessing.anatomy import Anatomy, place_grid, segment_anatomy
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.bias_field import estimate_bias_field
from nsaad_bids.preprocessing.intensity import (
    estimate_tissue_intensities,
    normalize_intensities,
    sanitize_intensities,
)
from nsaad_bids.preprocessing.scan import AlignedScan, PreprocessedScan
from nsaad_bids.registration.engines import DEFAULT_ENGINE, DeformableConfig

# Around the intracranial cavity, for the skull that the published methods' plane search uses.
BOX_MARGIN_MM = 8.0
# A manual mask enters the affine stage if the tissue network has missed this much of it. Below that, an edit
# leaves the affine as it was.
MIN_MISSED_LESION_ML = 50.0
# A voxel under this fraction of the WM intensity was removed by skull stripping.
MAX_BLANK_INTENSITY = 0.03
# Skull stripping cuts the medulla off anywhere below this height in the template.
MIN_STRIPPED_Z_MM = -60.0


def preprocess_scan(
    scan: Volume,
    atlas: Atlas,
    engine: str,
    deformation: DeformableConfig | None,
    lesion: Volume | None = None,
) -> PreprocessedScan:
    """Run both stages. `lesion` is a mask in the scan's space; without it, gross lesions are masked."""
    return warp_scan(align_scan(scan, atlas, engine, lesion), atlas, engine, deformation, lesion)


def align_scan(scan: Volume, atlas: Atlas, engine: str, lesion: Volume | None = None) -> AlignedScan:
    """Segment a scan's anatomy, remove strong shading and register it affinely. Raises `ScanRefused`."""
    scan = sanitize_intensities(scan)
    quality.validate_extent(scan.grid)
    anatomy = segment_anatomy(_smooth_for_anatomy(scan))
    quality.validate_predicted_contrast(anatomy.other_contrast_probability)

    brain = anatomy.to_volume(anatomy.image * anatomy.intracranial)
    excluded = anatomy.lesion | anatomy.unusable
    if lesion is not None:
        missed = (resample(lesion, anatomy.grid).data >= 0.5) & ~excluded
        if np.count_nonzero(missed) * anatomy.grid.voxel_ml > MIN_MISSED_LESION_ML:
            excluded |= missed
    affine = alignment.refine_affine(
        brain, anatomy.to_volume(excluded), atlas, engine, anatomy.template_to_scan
    )

    surface = (anatomy.labels > 0) & ~erode_mask(anatomy.labels > 0, 1)
    uncorrected = scan.crop(
        scan.grid.get_enclosing_box(anatomy.grid.to_world(np.argwhere(surface)), BOX_MARGIN_MM)
    )
    intracranial = resample(anatomy.to_volume(anatomy.intracranial), uncorrected.grid).data > 0.5
    return AlignedScan(
        uncorrected=uncorrected,
        intracranial_mask=uncorrected.with_data(intracranial),
        brain=brain,
        anatomy=anatomy,
        affine=affine,
        unexamined=_compute_unexamined_mask(anatomy, affine),
    )


def warp_scan(
    aligned: AlignedScan,
    atlas: Atlas,
    engine: str,
    deformation: DeformableConfig | None,
    lesion: Volume | None = None,
) -> PreprocessedScan:
    """Register an aligned scan with cost-function masking, and complete its quality control.

    If `deformation` is None, the result's transform is the affine. `lesion` is a mask in the scan's space;
    without it, the tissue network's lesions are masked. Raises `ScanRefused`.
    """
    anatomy = aligned.anatomy
    lesion_data = anatomy.lesion if lesion is None else resample(lesion, anatomy.grid).data >= 0.5
    lesion_mask = _project_mask(anatomy.to_volume(lesion_data), atlas, aligned.affine)
    # The warp must still follow a ventricle that has widened beside the lesion.
    excluded = dilate_mask(lesion_mask, 1) & ~dilate_mask(atlas.ventricles > 50, 1)
    excluded |= _project_mask(anatomy.to_volume(anatomy.unusable), atlas, aligned.affine)
    # Only a deformable fit tells a poor scan from an unusual brain, so an affine model gets one too.
    stage = (engine, deformation) if deformation else (DEFAULT_ENGINE, DeformableConfig())
    warp = alignment.register_deformable(anatomy, excluded, atlas, *stage, aligned.affine)
    abnormal = anatomy.to_volume(anatomy.lesion | anatomy.unusable | lesion_data)
    ncc = alignment.compute_registration_ncc(aligned.brain, abnormal, atlas, warp)

    unexamined = _project_mask(aligned.unexamined, atlas, warp)
    covered = atlas.brain & ~unexamined & ~flip_left_right(unexamined)
    coverage = float(np.count_nonzero(covered) / np.count_nonzero(atlas.brain))
    quality.validate_coverage(coverage)
    warped = resample(aligned.brain, atlas.grid, warp).data
    # Blank on both sides is outside the skull, or tight skull stripping, and not a cavity.
    valid_mask = covered & (np.maximum(warped, flip_left_right(warped)) >= MAX_BLANK_INTENSITY)
    if anatomy.is_stripped:
        valid_mask &= (
            atlas.affine[2, 3] + atlas.affine[2, 2] * np.arange(atlas.grid.shape[2]) > MIN_STRIPPED_Z_MM
        )
    quality.validate_brain_volume(np.count_nonzero(valid_mask) * atlas.grid.voxel_ml)
    bias = estimate_bias_field(warped * ~excluded * covered, atlas)
    warped /= bias
    tissue_intensities = estimate_tissue_intensities(warped, valid_mask, atlas)
    metrics = quality.evaluate_quality(ncc, tissue_intensities, coverage, anatomy.is_stripped)
    preprocessed = PreprocessedScan(
        **vars(aligned),
        template_to_scan=warp,
        bias=atlas.to_volume(bias),
        tissue_intensities=tissue_intensities,
        warped=atlas.to_volume(normalize_intensities(warped, tissue_intensities)),
        covered=covered,
        valid_mask=valid_mask,
        quality=replace(metrics, warnings=metrics.warnings + aligned.contrast_warnings),
    )
    return preprocessed if deformation else preprocessed.with_transform(aligned.affine)


def _smooth_for_anatomy(scan: Volume) -> Volume:
    """Remove the detail that the tissue network's grid cannot hold, on a grid no finer than it needs."""
    return smooth_to_resolution(downsample_volume(scan, TISSUE_GRID.spacing_mm / 2.5), TISSUE_GRID.spacing_mm)


def _compute_unexamined_mask(anatomy: Anatomy, affine: Transform) -> Volume:
    grid = place_grid(TISSUE_GRID, affine)
    mask = np.zeros(grid.shape, bool)
    if anatomy.unusable.any():
        mask = dilate_mask(resample(anatomy.to_volume(anatomy.unusable), grid).data >= 0.5, 1)
    return Volume(mask | flip_left_right(mask), grid.affine)


def _project_mask(mask: Volume, atlas: Atlas, template_to_scan: Transform) -> np.ndarray:
    """Return the atlas voxels that lie at least half inside a mask in the scan's space."""
    if not mask.data.any():
        return np.zeros(atlas.grid.shape, bool)
    return resample(mask.crop(get_bounding_box(mask.data, 1)), atlas.grid, template_to_scan).data >= 0.5
