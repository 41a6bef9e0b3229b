"""Fit a detector to the controls, and score each control by cross-validation."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nsaad_bids.methods.calibrated.detector import ChannelStatistics, Detector, VoxelScorer
from nsaad_bids.model.description import DetectorDescription, NamedTensors
from nsaad_bids.normative.features import (
    NormativeModel,
    compute_features,
    compute_symmetric_mean,
    compute_upper_fourth_moment,
)
from nsaad_bids.normative.masker import BrainMasker
from nsaad_bids.normative.supervoxels import Supervoxels, SupervoxelSvms

FOLD_COUNT = 10
# SVM training is superlinear in the sample size, and this many controls determine its few weights.
MAX_SVM_CONTROLS = 150
# A channel's unit is this quantile of the controls' maxima.
UNIT_QUANTILE = 0.8
# A floor for the unit, so that a channel that is nearly zero in all controls is not oversensitive.
MIN_UNIT = 3.0


def fit_with_cross_validation(
    controls: Sequence[np.ndarray],
    subject_ids: Sequence[str],
    masker: BrainMasker,
    description: DetectorDescription,
    network_tensors: Mapping[str, NamedTensors],
) -> tuple[Detector, np.ndarray]:
    """Fit the normative model, the SVMs and the channel scales, with k-fold cross-validation by subject.

    Parameters
    ----------
    controls : sequence of ndarray, shape (voxel_count,)
        Each control's intensities. They are read one at a time, in three passes.
    subject_ids : sequence of str
        The subject of each control. All scans of a subject are in one fold.
    masker : BrainMasker
    description, network_tensors
        The pretrained detector.

    Returns
    -------
    detector : Detector
        Fitted to all controls.
    scores : ndarray, shape (control_count,)
        Each control's score under the normative model and the SVMs of the other folds.
    """
    control_folds = np.unique(subject_ids, return_inverse=True)[1] % FOLD_COUNT
    folds = np.unique(control_folds)
    fold_members = [np.flatnonzero(control_folds == fold).tolist() for fold in folds]

    def sum_by_fold(transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return np.array(
            [
                sum(transform(compute_features(controls[index], masker)) for index in members)
                for members in fold_members
            ]
        )

    feature_sums = sum_by_fold(lambda features: features)
    mean = compute_symmetric_mean(feature_sums.sum(axis=0), len(controls), masker)
    moment_sums = sum_by_fold(lambda features: compute_upper_fourth_moment(features, mean))

    def fit_normative_model(fold_mask: np.ndarray) -> NormativeModel:
        control_count = int(np.count_nonzero(fold_mask[control_folds]))
        return NormativeModel.from_sums(
            feature_sums[fold_mask].sum(axis=0), moment_sums[fold_mask].sum(axis=0), control_count, masker
        )

    supervoxels = Supervoxels.from_atlas(masker)
    statistics: dict[int, ChannelStatistics] = {}
    for fold, members in zip(folds, fold_members, strict=True):
        normative_model = fit_normative_model(folds != fold)
        for index in members:
            scorer = VoxelScorer(description, network_tensors, normative_model, masker, controls[index])
            statistics[index] = ChannelStatistics.from_scorer(scorer, supervoxels)

    def fit_supervoxel_svms(fold_mask: np.ndarray) -> SupervoxelSvms:
        indices = np.flatnonzero(fold_mask[control_folds])
        sample = indices[:: (len(indices) - 1) // MAX_SVM_CONTROLS + 1]
        return SupervoxelSvms.fit(np.array([statistics[index].histograms for index in sample]))

    held_out_svms = [fit_supervoxel_svms(folds != fold) for fold in folds]
    channel_maxima = np.array(
        [
            statistics[index].compute_channel_maxima(description, held_out_svms[fold])
            for index, fold in enumerate(control_folds)
        ]
    )
    scales = compute_channel_scales(channel_maxima, description)
    all_folds = np.ones(len(folds), bool)
    normative_model, svms = fit_normative_model(all_folds), fit_supervoxel_svms(all_folds)
    detector = Detector(description, network_tensors, normative_model, supervoxels, svms, scales)
    return detector, (channel_maxima * scales).max(axis=1)


def compute_channel_scales(channel_maxima: np.ndarray, description: DetectorDescription) -> np.ndarray:
    """Return each channel's weight over its unit, from maxima of shape (control_count, channel_count)."""
    weights = np.array([channel["weight"] for channel in description["channels"]], np.float32)
    units = np.maximum(np.quantile(channel_maxima, UNIT_QUANTILE, axis=0), MIN_UNIT)
    return (weights / units).astype(np.float32)
