"""SOSM-A (Martins et al. 2017): a watershed segmentation of the brain structures, seeded from an atlas."""

import numpy as np
import SimpleITK as sitk

from nsaad_bids.imaging.filters import dilate_mask, erode_mask
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.published.intensity import compute_gradient_magnitude, compute_otsu_threshold
from nsaad_bids.preprocessing.atlas import BRAIN_STRUCTURES, Atlas

BACKGROUND = len(BRAIN_STRUCTURES) + 1
# Not 100, so that one outlying control does not widen the uncertain band.
MIN_SEED_PERCENT = 95
# CSF that contains a cube of this radius is a ventricle or a cavity, not a sulcus.
MIN_CAVITY_RADIUS_MM = 2.0
# Edges within tissue are downweighted, so that the watershed does not stop at the GM/WM boundary.
TISSUE_EDGE_WEIGHT = 0.15


def segment_structures(image: Volume, template_to_scan: Transform, atlas: Atlas) -> Volume:
    """Return uint8 labels of `BRAIN_STRUCTURES`, on the grid of an image with integer intensities.

    Only the transform's affine part is used, since a deformation pulls the atlas's surface into a cavity.
    """
    scan_to_template = Transform(template_to_scan.affine).inverse
    seeds = resample(
        _get_atlas_seeds(atlas), image.grid, scan_to_template, nearest=True, fill=BACKGROUND
    ).data
    csf_threshold = compute_otsu_threshold(image.data[seeds != BACKGROUND])
    csf = (image.data <= csf_threshold) & (seeds != BACKGROUND)
    radius_voxels = np.ceil(MIN_CAVITY_RADIUS_MM / image.grid.spacing_mm - 0.1).astype(int)
    sulci = csf & ~dilate_mask(erode_mask(csf, radius_voxels), radius_voxels)

    above_csf = np.maximum(image.data, csf_threshold).astype(np.float32) - csf_threshold
    gradient = compute_gradient_magnitude(image.with_data(image.data - (1 - TISSUE_EDGE_WEIGHT) * above_csf))
    watershed_labels = _run_watershed(gradient, seeds=seeds * ~sulci)
    # A sulcal voxel removed from the seeds keeps its atlas label.
    return image.with_data(np.where(seeds > 0, seeds, watershed_labels) % BACKGROUND)


def _get_atlas_seeds(atlas: Atlas) -> Volume:
    """Return labels that are 0 in the uncertain band, widened by a voxel as the atlas is deformable."""
    labels = np.zeros(atlas.grid.shape, np.uint8)
    for label, percent in enumerate(
        [*atlas.structures, 100 - atlas.structures.sum(axis=0, dtype=int)], start=1
    ):
        labels[erode_mask(percent >= MIN_SEED_PERCENT, 1)] = label
    return atlas.to_volume(labels)


def _run_watershed(gradient: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    # ITK keeps a queue for each distinct height, so few heights are much faster.
    heights = np.rint(gradient * (255 / gradient.max())).astype(np.uint8)
    image, markers = map(sitk.GetImageFromArray, (heights, seeds))
    return sitk.GetArrayFromImage(
        sitk.MorphologicalWatershedFromMarkers(image, markers, markWatershedLine=False)
    )
