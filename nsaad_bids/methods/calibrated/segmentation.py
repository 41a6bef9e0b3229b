"""Segment each cluster in native space, at the scan's resolution."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import ndimage

from nsaad_bids.imaging.filters import (
    apply_gaussian_filter,
    apply_masked_gaussian,
    dilate_mask,
    smooth_to_resolution,
)
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.transforms import sample_voxels
from nsaad_bids.imaging.volume import Box, Volume, get_bounding_box
from nsaad_bids.methods.calibrated.detector import BACKGROUND_LOGIT, Detector
from nsaad_bids.networks.encoding import CSF_INTENSITY
from nsaad_bids.normative.anomaly_maps import AnomalyMaps, Cluster, scatter_to_volume
from nsaad_bids.preprocessing.scan import PreprocessedScan

# The next three pairs are (value for a very small lesion, value for a very large one). A cluster of this
# volume gets their mean.
MIDPOINT_VOLUME_ML = 25.0
INTENSITY_TERM_SIGMA_MM = (0.3, 1.0)
BOUNDARY_LOGIT = (1.2, -1.2)
INTENSITY_TERM_WEIGHT = (3.5, 0.7)
# If a whole cluster has low logits, the boundary is at least this far below their maximum.
MIN_LOGIT_MARGIN = 2.0

# Next to a lesion of this volume, ex vacuo dilation can move a ventricle wall this far past the warped one.
MIN_DILATING_LESION_ML, MAX_VENTRICLE_DILATION_MM = 60.0, 7.0
# A voxel is pure CSF under the first intensity, and partial-volume CSF under the second.
MAX_PURE_CSF_INTENSITY, MAX_PARTIAL_CSF_INTENSITY = 0.38, 0.5

# How far a segmentation may extend beyond its cluster.
SEARCH_RADIUS_MM = 4.0
# Finer voxels add noise but no boundary information.
RESOLUTION_MM = 1.0
# The contralateral residual contributes to the expected intensity with this weight, up to this magnitude.
MIRROR_WEIGHT, MAX_MIRROR_RESIDUAL = 0.5, 0.3
# A cluster's core is above this fraction of its maximum.
CORE_FRACTION = 0.7
# The intensity term changes sign at this fraction of the core's contrast, or at this contrast if lower.
BOUNDARY_CONTRAST_FRACTION, MAX_BOUNDARY_CONTRAST = 0.5, 0.4
# It saturates this far from that contrast.
CONTRAST_RAMP_WIDTH = 0.1


@dataclass(frozen=True, eq=False)
class Segment:
    """A cluster's mask in a box of the native grid."""

    score: float
    box: Box
    mask: np.ndarray
    core: np.ndarray
    """The part of `mask` that decides whether it repeats another segment."""


@dataclass(frozen=True, eq=False)
class LesionSegmenter:
    """Thresholds the sum of a network's logits and an intensity term.

    The logits locate the lesion on the coarser atlas grid. The intensity term measures whether a native
    voxel has the contrast of the cluster's core, which moves the boundary to an image edge if there is one.
    """

    warped_scan: PreprocessedScan
    native: Volume
    maps: AnomalyMaps
    detector: Detector

    def segment_cluster(self, cluster: Cluster) -> Segment:
        masker, atlas = self.detector.masker, self.detector.masker.atlas
        points_mm = self.warped_scan.template_to_scan(atlas.grid.to_world(cluster.voxels))
        box = self.native.grid.get_enclosing_box(points_mm, SEARCH_RADIUS_MM + atlas.grid.spacing_mm[0])
        to_box = partial(sample_voxels, voxels=np.array(self.warped_scan.atlas_voxels[:, *box]))
        anomaly_map = to_box(scatter_to_volume(cluster.voxels, cluster.values, masker))
        core = anomaly_map >= CORE_FRACTION * anomaly_map.max(initial=1e-6)
        if not core.any():
            return Segment(cluster.score, box, core, core)
        cluster_mask = scatter_to_volume(cluster.voxels, True, masker)
        cluster_ml = len(cluster.voxels) * atlas.grid.voxel_ml
        interpolate = partial(_interpolate_linearly, fraction=cluster_ml / (cluster_ml + MIDPOINT_VOLUME_ML))
        scan = smooth_to_resolution(self.native.crop(box), RESOLUTION_MM)
        search_mask = to_box(apply_gaussian_filter(self.warped_scan.valid_mask, 0.6)) > 0.3
        radius_voxels = SEARCH_RADIUS_MM / atlas.grid.spacing_mm[0]
        search_mask &= to_box(_dilate_by_distance(cluster_mask, radius_voxels)) >= 0.5
        if cluster_ml > MIN_DILATING_LESION_ML and not cluster.is_hyperintense:
            search_mask &= ~_grow_ventricles(scan, to_box(atlas.ventricles) > 50)

        expected = to_box(self._expected_intensities)
        intensity_term = apply_masked_gaussian(
            _compute_intensity_term(scan.data, expected, core, cluster.is_hyperintense),
            search_mask,
            interpolate(INTENSITY_TERM_SIGMA_MM) / scan.grid.spacing_mm,
        )
        logits = to_box(self._extrapolated_logits[int(cluster.is_hyperintense)])
        threshold = min(interpolate(BOUNDARY_LOGIT), logits[core].max() - MIN_LOGIT_MARGIN)
        is_lesion = logits + interpolate(INTENSITY_TERM_WEIGHT) * intensity_term > threshold
        lesion = _keep_seeded_components(search_mask & is_lesion, core)
        return (
            Segment(cluster.score, box, lesion, core & lesion)
            if lesion.any()
            else Segment(cluster.score, box, core, core)
        )

    @cached_property
    def _expected_intensities(self) -> np.ndarray:
        """An estimate of the scan without its lesions, on the atlas grid."""
        masker, scan = self.detector.masker, self.warped_scan
        atlas = masker.atlas
        # The normative mean is blurred and the atlas is sharp; an individual brain is between the two.
        normative_mean = self.detector.normative_model.get_intensity_maps(masker)[0]
        mean = np.where(atlas.brain, (normative_mean + atlas.head) / 2, atlas.head)
        residual = apply_gaussian_filter(scan.warped.data, 0.6) - mean
        residual = residual.clip(-MAX_MIRROR_RESIDUAL, MAX_MIRROR_RESIDUAL)
        healthy_weight = np.interp(masker.unmask(self.maps.combined), (0.3, 0.9), (1, 0)) * scan.valid_mask
        return mean + MIRROR_WEIGHT * flip_left_right(healthy_weight.astype(np.float32) * residual)

    @cached_property
    def _extrapolated_logits(self) -> np.ndarray:
        """Shape (2, x, y, z), extended past the atlas's brain mask, since the scan's brain may be larger."""
        outputs = self.maps.logits[self.detector.description["segmenter"]["network"]]
        logits = self.detector.masker.unmask(np.stack([outputs["hypointense"], outputs["hyperintense"]]))
        valid_mask = self.warped_scan.valid_mask
        extrapolated = apply_masked_gaussian(logits - BACKGROUND_LOGIT, valid_mask, 0.7) + BACKGROUND_LOGIT
        return np.where(valid_mask, logits, extrapolated)


SEGMENTER_KINDS = {"logit_and_intensity": LesionSegmenter}


def segment_clusters(
    clusters: list[Cluster],
    native: Volume,
    warped_scan: PreprocessedScan,
    maps: AnomalyMaps,
    detector: Detector,
) -> list[Segment]:
    """Segment clusters of the atlas grid with the detector's segmenter."""
    segmenter = SEGMENTER_KINDS[detector.description["segmenter"]["kind"]](
        warped_scan, native, maps, detector
    )
    return [segmenter.segment_cluster(cluster) for cluster in clusters]


def label_segments(
    segments: list[Segment], allowed: Volume, score_threshold: float, max_subthreshold_count: int
) -> tuple[Volume, list[float]]:
    """Label segments by descending score, inside the mask `allowed`.

    Returns
    -------
    labels : Volume
        uint16, from 1. A segment whose core is mostly taken, or not allowed, gets no label.
    scores : list of float
        The score of each label.
    """
    labels = np.zeros(allowed.grid.shape, np.uint16)
    scores: list[float] = []
    for segment in sorted(segments, key=lambda segment: -segment.score):
        if sum(score <= score_threshold for score in scores) == max_subthreshold_count:
            break
        core = segment.core & allowed.data[segment.box]
        is_unlabeled = labels[segment.box] == 0
        if 2 * np.count_nonzero(core & is_unlabeled) > np.count_nonzero(core):
            scores.append(segment.score)
            labels[segment.box][segment.mask & is_unlabeled & allowed.data[segment.box]] = len(scores)
    return allowed.with_data(labels), scores


def _interpolate_linearly(endpoints: tuple[float, float], fraction: float) -> float:
    return endpoints[0] + fraction * (endpoints[1] - endpoints[0])


def _compute_intensity_term(
    intensities: np.ndarray, expected: np.ndarray, core: np.ndarray, is_hyperintense: bool
) -> np.ndarray:
    """Return values in [-1, 1]. Saturation keeps a high-contrast lesion from pushing its boundary outward."""
    if is_hyperintense:
        contrast = intensities - expected
    else:
        # The relative signal loss, which is similar in GM and WM.
        contrast = (expected - np.maximum(intensities, CSF_INTENSITY)) / np.maximum(expected - 0.1, 0.2)
    core_contrast = float(np.median(contrast[core]))
    boundary_contrast = min(BOUNDARY_CONTRAST_FRACTION * core_contrast, MAX_BOUNDARY_CONTRAST)
    return ((contrast - boundary_contrast) / CONTRAST_RAMP_WIDTH).clip(-1, 1)


def _dilate_by_distance(mask: np.ndarray, radius_voxels: float) -> np.ndarray:
    dilated = np.zeros_like(mask)
    box = get_bounding_box(mask, int(radius_voxels) + 1)
    dilated[box] = ndimage.distance_transform_edt(~mask[box]) <= radius_voxels
    return dilated


def _grow_ventricles(scan: Volume, atlas_ventricles: np.ndarray) -> np.ndarray:
    """Dilate the atlas's ventricles geodesically within CSF, so that the ventricle wall stops the growth."""
    spacing_mm = scan.grid.spacing_mm
    pure_csf, partial_csf = scan.data < MAX_PURE_CSF_INTENSITY, scan.data < MAX_PARTIAL_CSF_INTENSITY
    iterations = int(np.ceil(MAX_VENTRICLE_DILATION_MM / spacing_mm.min()))
    ventricles = ndimage.binary_dilation(atlas_ventricles & partial_csf, iterations=iterations, mask=pure_csf)
    return dilate_mask(ventricles, np.rint(2.0 / spacing_mm).astype(int)) & partial_csf


def _keep_seeded_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the connected components of `mask` that contain a seed."""
    components, component_count = ndimage.label(mask)
    is_seeded = np.zeros(component_count + 1, bool)
    is_seeded[components[seeds & mask]] = True
    return is_seeded[components]
