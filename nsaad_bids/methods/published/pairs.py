"""Shared by SAAD and N-SAAD: the controls' asymmetry maps, and the classification of supervoxel pairs."""

from collections.abc import Sequence
from dataclasses import replace
from tempfile import TemporaryFile

import numpy as np

from nsaad_bids.imaging.filters import apply_masked_gaussian, smooth_to_resolution
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.published.asymmetry import compute_asymmetry
from nsaad_bids.methods.published.hemispheres import get_cerebrum
from nsaad_bids.methods.published.intensity import INTENSITY_COUNT, quantize_intensities
from nsaad_bids.methods.published.preprocessing import StandardizedScan, standardize_control
from nsaad_bids.methods.results import Detection, SupervoxelPair, compute_finding_properties
from nsaad_bids.methods.training import TrainingSample
from nsaad_bids.model.config import ModelConfig
from nsaad_bids.model.model import Model
from nsaad_bids.normative.svm import assign_bins, compute_histograms, compute_margins, fit_svms
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.scan import AlignedScan

BIN_COUNT = 128
"""As in the paper. A control's map is used only in histograms, so only its bin indices are stored."""
MISSING_BIN = 255
# The normal asymmetry map is extrapolated, since a patient's hemisphere may exceed the template's.
EXTENSION_SIGMA_MM = 2.0
# The number of pairs just inside their SVM's boundary that are offered to a reviewer.
CANDIDATE_COUNT = 3


def prepare_control(scan: AlignedScan, atlas: Atlas, config: ModelConfig) -> np.ndarray:
    """Return the bin index of the control's asymmetry at each voxel of the template's right hemisphere."""
    control = standardize_control(scan, atlas, config.engine, config.deformation)
    image, valid_mask = control.warp_to_template()
    right_mask = get_cerebrum(atlas).right_mask
    bins = assign_bins(
        compute_asymmetry(image, flip_left_right(image))[right_mask], 0, INTENSITY_COUNT, BIN_COUNT
    )
    return np.where(valid_mask[right_mask], bins, MISSING_BIN)


def fit(samples: Sequence[TrainingSample], atlas: Atlas, config: ModelConfig) -> Model:
    """Store each control's asymmetry map, with missing voxels imputed by the mean, and the mean map."""
    cerebrum = get_cerebrum(atlas)
    bin_sum, valid_count = np.zeros((2, np.count_nonzero(cerebrum.right_mask)))
    for sample in samples:
        bin_sum += sample.data * (sample.data != MISSING_BIN)
        valid_count += sample.data != MISSING_BIN
    mean_bin = bin_sum / np.maximum(valid_count, 1)

    with TemporaryFile() as file:
        maps = np.memmap(file, np.uint8, "w+", shape=(len(samples), len(mean_bin)))
    for control_map, sample in zip(maps, samples, strict=True):
        control_map[:] = np.where(sample.data == MISSING_BIN, np.rint(mean_bin), sample.data)

    normal_asymmetry = np.zeros(cerebrum.grid.shape, np.float32)
    normal_asymmetry[cerebrum.right_mask] = (mean_bin + 0.5) * (INTENSITY_COUNT / BIN_COUNT)
    normal_asymmetry = np.maximum(normal_asymmetry, flip_left_right(normal_asymmetry))
    extended = np.where(
        cerebrum.mask,
        normal_asymmetry,
        apply_masked_gaussian(normal_asymmetry, cerebrum.mask, EXTENSION_SIGMA_MM),
    )
    atlas_map = resample(
        smooth_to_resolution(cerebrum.to_volume(normal_asymmetry), atlas.grid.spacing_mm[0]), atlas.grid
    ).data
    arrays = {
        "control_asymmetry": maps,
        "normal_levels": quantize_intensities(extended),
        "normal_asymmetry": atlas_map / (INTENSITY_COUNT - 1),
    }
    return Model(config, atlas, arrays, tuple(sample.control for sample in samples))


def compute_pair_scores(
    excess: np.ndarray, labels: np.ndarray, labels_template: np.ndarray, model: Model
) -> np.ndarray:
    """Fit a one-class SVM to the controls in each supervoxel, and return the patient's margins.

    `labels` is on the grid of `excess`, and `labels_template` on the template cerebrum's grid. A positive
    margin is abnormal.
    """
    label_count = int(labels.max())
    regions = labels_template[get_cerebrum(model.atlas).right_mask]
    controls = np.stack(
        [
            compute_histograms(bins, regions, label_count, BIN_COUNT)
            for bins in model.arrays["control_asymmetry"]
        ]
    )
    patient = compute_histograms(
        assign_bins(excess[labels > 0], 0, INTENSITY_COUNT, BIN_COUNT),
        labels[labels > 0],
        label_count,
        BIN_COUNT,
    )
    # A supervoxel outside the template's hemisphere has empty histograms, and so a margin of 0.
    return compute_margins(patient, *fit_svms(controls))


def build_pair_detection(
    scan: StandardizedScan, pair_labels: Volume, scores: np.ndarray, excess: np.ndarray, structures: Volume
) -> Detection:
    """Return one finding for each abnormal pair. All images are in native space and cover both hemispheres.

    A finding's score is its excess asymmetry integrated over ml. The SVM margin would rank tiny pairs first.
    """
    pair_labels = pair_labels.with_data(pair_labels.data * scan.preprocessed.intracranial_mask.data)
    anomaly_map = pair_labels.with_data(excess.astype(np.float32) / (INTENSITY_COUNT - 1))
    labels = pair_labels.data.ravel()
    integrated_excess = np.bincount(labels, anomaly_map.data.ravel())[1:] * anomaly_map.grid.voxel_ml
    # A supervoxel of the template can fall between the voxels of a coarser scan.
    nonempty_indices = np.flatnonzero(np.bincount(labels)[1:])
    abnormal_count = np.count_nonzero(scores[nonempty_indices] > 0)
    reported = nonempty_indices[np.argsort(-scores[nonempty_indices], kind="stable")][
        : abnormal_count + CANDIDATE_COUNT
    ]
    reported = reported[np.lexsort((-integrated_excess[reported], scores[reported] <= 0))]
    rank_lookup = np.zeros(len(scores) + 1, np.uint16)
    rank_lookup[reported + 1] = np.arange(1, len(reported) + 1)
    ranked_labels = pair_labels.with_data(rank_lookup[pair_labels.data])
    properties = compute_finding_properties(
        ranked_labels,
        integrated_excess[reported].tolist(),
        [None] * len(reported),
        scan.preprocessed,
        scan.atlas,
    )
    findings = tuple(replace(finding, side="both") for finding in properties)
    return Detection(
        preprocessed=scan.preprocessed,
        findings=findings[:abnormal_count],
        candidates=findings[abnormal_count:],
        cluster_labels=ranked_labels,
        anomaly_map=anomaly_map,
        structures=structures,
        pair_labels=pair_labels,
        pairs=tuple(
            SupervoxelPair(n + 1, float(scores[n]), bool(scores[n] > 0)) for n in nonempty_indices.tolist()
        ),
        score=findings[0].score if abnormal_count else 0.0,
        p_value=None,
    )
