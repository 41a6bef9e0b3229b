"""Calibrated N-SAAD, the default method: lateralized lesion masks at a controlled family-wise error rate."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.transforms import resample_mask
from nsaad_bids.methods.calibrated.calibration import fit_with_cross_validation
from nsaad_bids.methods.calibrated.contrast_refinement import refine_findings
from nsaad_bids.methods.calibrated.detector import Detector, load_pretrained_detector
from nsaad_bids.methods.calibrated.segmentation import label_segments, segment_clusters
from nsaad_bids.methods.results import Detection, SupervoxelPair, compute_finding_properties
from nsaad_bids.methods.training import TrainingSample
from nsaad_bids.model.config import DEFAULT_FALSE_ALARM_RATE, ModelConfig
from nsaad_bids.model.conformal import compute_conformal_p_value, compute_score_threshold
from nsaad_bids.model.model import Model
from nsaad_bids.normative.anomaly_maps import AnomalyMaps, Cluster, extract_clusters, scatter_to_volume
from nsaad_bids.normative.features import Feature
from nsaad_bids.normative.masker import get_brain_masker
from nsaad_bids.normative.warp_smoothing import extract_intensities, smooth_warp
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.pipeline import warp_scan
from nsaad_bids.preprocessing.scan import (
    AlignedScan,
    PreprocessedScan,
    compute_coverage_mask,
    warp_structures,
)
from nsaad_bids.preprocessing.screening import validate_control_scan

# A larger lesion distorts the registration and the bias field, so both are repeated with it masked.
MIN_SECOND_PASS_ML = 15.0
# Subthreshold clusters that are offered to a reviewer.
MAX_CANDIDATES = 3


def prepare_control(scan: AlignedScan, atlas: Atlas, config: ModelConfig) -> np.ndarray:
    """Return a control's normalized intensities as a masked vector."""
    preprocessed = warp_scan(scan, atlas, config.engine, config.deformation)
    validate_control_scan(preprocessed, atlas)
    return extract_intensities(smooth_warp(preprocessed, atlas), get_brain_masker(atlas))


def fit(samples: Sequence[TrainingSample], atlas: Atlas, config: ModelConfig) -> Model:
    """Fit and calibrate the pretrained detector. No control is excluded by its score, which would bias it."""
    masker = get_brain_masker(atlas)
    subject_ids = [sample.control.subject_id for sample in samples]
    detector, scores = fit_with_cross_validation(
        [sample.data for sample in samples], subject_ids, masker, *load_pretrained_detector()
    )
    controls = tuple(
        replace(sample.control, score=float(score)) for sample, score in zip(samples, scores, strict=True)
    )
    asymmetry_std = masker.unmask(detector.normative_model.std[Feature.ASYMMETRY_FINE]).astype(np.float16)
    arrays = detector.to_arrays() | {"normal_asymmetry": asymmetry_std}
    return Model(
        config,
        atlas,
        arrays,
        controls,
        detector=detector.description,
        network_tensors=detector.network_tensors,
    )


@dataclass(frozen=True, eq=False)
class DetectionPass:
    """The anomaly maps and clusters of a scan under one registration."""

    preprocessed: PreprocessedScan
    smoothed_warp_scan: PreprocessedScan
    maps: AnomalyMaps
    clusters: list[Cluster]
    """Those above the score threshold."""
    candidates: list[Cluster]


def run_detection_pass(
    preprocessed: PreprocessedScan, detector: Detector, score_threshold: float
) -> DetectionPass:
    scan = smooth_warp(preprocessed, detector.masker.atlas)
    maps = detector.compute_anomaly_maps(extract_intensities(scan, detector.masker))
    clusters = extract_clusters(maps, detector.masker, score_threshold, MAX_CANDIDATES)
    significant_count = sum(cluster.score > score_threshold for cluster in clusters)
    return DetectionPass(preprocessed, scan, maps, clusters[:significant_count], clusters[significant_count:])


def compute_exclusion_mask(detection_pass: DetectionPass, detector: Detector) -> np.ndarray:
    """Return the mask for cost-function masking, on the atlas grid.

    It holds only the cluster voxels with a positive logit, since healthy tissue that is excluded from the
    registration appears abnormal.
    """
    masker = detector.masker
    voxels = np.vstack([np.empty((0, 3), int), *(cluster.voxels for cluster in detection_pass.clusters)])
    logits = detection_pass.maps.logits[detector.description["segmenter"]["network"]]
    is_lesion = np.maximum(logits["hypointense"], logits["hyperintense"]) > 0
    return scatter_to_volume(voxels, True, masker) & masker.unmask(is_lesion)


def detect(scan: AlignedScan, model: Model) -> Detection:
    """Register, score, cluster and segment one scan; repeat with cost-function masking for a large lesion."""
    atlas, config, detector = model.atlas, model.config, Detector.from_model(model)
    threshold = compute_score_threshold(
        model.calibration, config.false_alarm_rate or DEFAULT_FALSE_ALARM_RATE
    )

    preprocessed = warp_scan(scan, atlas, config.engine, model.deformation)
    final_pass = run_detection_pass(preprocessed, detector, threshold)
    exclusion_mask = compute_exclusion_mask(final_pass, detector)
    if np.count_nonzero(exclusion_mask) * atlas.grid.voxel_ml > MIN_SECOND_PASS_ML:
        # The scan has passed quality control, so a second registration that fails it is discarded.
        with suppress(ScanRefused):
            lesion = resample_mask(
                atlas.to_volume(exclusion_mask), scan.anatomy.grid, preprocessed.template_to_scan.inverse
            )
            masked_scan = warp_scan(scan, atlas, config.engine, model.deformation, lesion)
            second_pass = run_detection_pass(masked_scan, detector, threshold)
            final_pass = second_pass if second_pass.clusters else final_pass

    preprocessed, warped_scan, maps = final_pass.preprocessed, final_pass.smoothed_warp_scan, final_pass.maps
    segments = segment_clusters(
        final_pass.clusters + final_pass.candidates, preprocessed.native, warped_scan, maps, detector
    )
    coverage_mask = compute_coverage_mask(scan)
    labels, scores = label_segments(segments, coverage_mask, threshold, MAX_CANDIDATES)
    significant_count = sum(score > threshold for score in scores)
    labels = refine_findings(labels, significant_count, preprocessed.native, scan.contrasts, coverage_mask)
    p_values = [compute_conformal_p_value(score, model.calibration) for score in scores]
    findings = compute_finding_properties(labels, scores, p_values, preprocessed, atlas)
    scan_score = float(maps.combined.max())
    return Detection(
        preprocessed=preprocessed,
        findings=findings[:significant_count],
        candidates=findings[significant_count:],
        cluster_labels=labels,
        anomaly_map=warped_scan.to_native(detector.masker.unmask(maps.combined)),
        structures=warp_structures(warped_scan, atlas),
        pair_labels=warped_scan.to_native(detector.supervoxels.pair_labels, nearest=True),
        pairs=tuple(
            SupervoxelPair(label, float(margin), bool(margin > threshold))
            for label, margin in enumerate(maps.pair_margins, start=1)
        ),
        score=scan_score,
        p_value=compute_conformal_p_value(scan_score, model.calibration),
    )
