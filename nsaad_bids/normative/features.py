"""Voxel-wise features, and the normative model: their mean and standard deviation among the controls."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from nsaad_bids.normative.masker import BrainMasker
from nsaad_bids.preprocessing.intensity import compute_robust_std


class Feature(IntEnum):
    """Hypointensity is the negated, smoothed intensity. Asymmetry is its excess over the mirror voxel's."""

    HYPOINTENSITY_FINE = 0
    HYPOINTENSITY_MEDIUM = 1
    ASYMMETRY_FINE = 2
    ASYMMETRY_MEDIUM = 3


HYPOINTENSITY_FEATURES, ASYMMETRY_FEATURES = slice(0, 2), slice(2, 4)
# The Gaussian sigma of each scale: for lacunes, and for lesions wider than a sulcus.
SCALE_SIGMAS_MM = {"fine": 1.6, "medium": 3.2}
# A floor for each feature's standard deviation, so that uniform WM does not give huge z-scores.
MIN_STD = np.array([0.035, 0.02, 0.035, 0.02], np.float32)[:, None]
# Pools the variance estimate over neighboring voxels, since a few dozen controls give a noisy one.
VARIANCE_SIGMA_MM = 3.0
# The fourth moment of a standard normal variable's positive part.
HALF_NORMAL_FOURTH_MOMENT = 1.5
# The centers of the strata, as quantiles of the normative standard deviation: from deep WM to sulci.
STRATUM_QUANTILES = (0.1, 0.4, 0.7, 0.93)
# A scan's median and spread of z-scores are estimated from every n-th voxel.
SAMPLE_STRIDE = 11
# A floor for that spread, so that a heavily smoothed scan's z-scores are not inflated.
MIN_Z_SPREAD = 0.35
# Asymmetry raises a score to at most this multiple of the hypointensity z-score. This determines the side:
# the voxels contralateral to a hyperintense lesion are asymmetric too, but not hypointense.
MAX_ASYMMETRY_GAIN = 1.3


def compute_features(intensities: np.ndarray, masker: BrainMasker) -> np.ndarray:
    """Return shape (feature_count, voxel_count). NaN intensities are replaced by the atlas's."""
    hypointensity = -np.where(np.isfinite(intensities), intensities, masker.apply_mask(masker.atlas.head))
    smoothed = np.stack([masker.smooth_vector(hypointensity, sigma) for sigma in SCALE_SIGMAS_MM.values()])
    return np.concatenate([smoothed, smoothed - masker.flip_vector(smoothed)])


def compute_symmetric_mean(feature_sum: np.ndarray, control_count: int, masker: BrainMasker) -> np.ndarray:
    """Return the mean over the controls and their mirror images, in which every asymmetry is zero."""
    mean = (feature_sum + masker.flip_vector(feature_sum)) / (2 * control_count)
    mean[ASYMMETRY_FEATURES] = 0
    return mean


def compute_upper_fourth_moment(features: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return max(`features` - `mean`, 0) ** 4, whose mean measures the tail that causes false alarms."""
    return np.square(np.square(np.maximum(features - mean, 0)))


def compute_one_sided_score(z_scores: np.ndarray, scale: str) -> np.ndarray:
    """Combine the hypointensity and asymmetry z-scores at one scale into a masked vector."""
    index = list(SCALE_SIGMAS_MM).index(scale)
    hypointensity, asymmetry = z_scores[HYPOINTENSITY_FEATURES][index], z_scores[ASYMMETRY_FEATURES][index]
    return np.minimum((hypointensity + asymmetry) / 2, MAX_ASYMMETRY_GAIN * hypointensity)


@dataclass(frozen=True, eq=False)
class NormativeModel:
    """A left-right symmetric Gaussian model of each feature. Shapes are (feature_count, voxel_count)."""

    mean: np.ndarray
    std: np.ndarray
    """Of the normal distribution with the same upper fourth moment as the controls."""

    @staticmethod
    def from_sums(
        feature_sum: np.ndarray, moment_sum: np.ndarray, control_count: int, masker: BrainMasker
    ) -> NormativeModel:
        """Fit the model to the controls' sums of `compute_features` and `compute_upper_fourth_moment`."""
        moment = (moment_sum + masker.flip_vector(moment_sum)) / (2 * control_count)
        variance = np.sqrt(masker.smooth_vector(moment, VARIANCE_SIGMA_MM) / HALF_NORMAL_FOURTH_MOMENT)
        mean = compute_symmetric_mean(feature_sum, control_count, masker)
        return NormativeModel(mean, np.sqrt(variance + MIN_STD**2))

    def compute_z_scores(self, intensities: np.ndarray, masker: BrainMasker) -> np.ndarray:
        """Compute z-scores, then standardize them robustly within the scan, by strata of variability.

        The second step removes scanner effects and the global effect of atrophy on the sulci.

        Parameters
        ----------
        intensities : ndarray, shape (voxel_count,)
            Normalized intensities, NaN where the scan has no valid data.
        masker : BrainMasker

        Returns
        -------
        ndarray, shape (feature_count, voxel_count)
            Zero where `intensities` is NaN.
        """
        is_valid = np.isfinite(intensities)
        z_scores = (compute_features(intensities, masker) - self.mean) / self.std
        sample = np.flatnonzero(masker.is_right & is_valid)[::SAMPLE_STRIDE]
        sample = np.concatenate([sample, masker.mirror_indices[sample]])
        strata = [z_scores[:, sample[weights[sample] >= 0.5]] for weights in self.stratum_weights]
        medians = np.array([np.median(values, axis=1) for values in strata])
        # No stratum's spread may be under the whole brain's, because some pipelines flatten WM.
        min_spread = compute_robust_std(z_scores[:, sample]).clip(MIN_Z_SPREAD)
        spreads = np.maximum([compute_robust_std(values) for values in strata], min_spread)
        return (z_scores - medians.T @ self.stratum_weights) / (spreads.T @ self.stratum_weights) * is_valid

    @cached_property
    def stratum_weights(self) -> np.ndarray:
        """Each voxel's membership of each stratum, with shape (stratum_count, voxel_count)."""
        std = self.std[Feature.HYPOINTENSITY_MEDIUM]
        knots = np.quantile(std[::SAMPLE_STRIDE], STRATUM_QUANTILES)
        return np.array([np.interp(std, knots, one_hot) for one_hot in np.eye(len(knots))], np.float32)

    def get_intensity_maps(self, masker: BrainMasker) -> np.ndarray:
        """Return the intensity's mean and standard deviation, shape (2, x, y, z), zero outside the brain."""
        feature = Feature.HYPOINTENSITY_FINE
        return masker.unmask(np.stack([-self.mean[feature], self.std[feature]]))

    def to_arrays(self, masker: BrainMasker) -> dict[str, np.ndarray]:
        """Return the stored arrays: the right half, in float16, without the means that are zero."""
        arrays = {"mean": self.mean[HYPOINTENSITY_FEATURES], "deviation": self.std}
        return {
            name: array[:, masker.is_right].astype(np.float16, order="C") for name, array in arrays.items()
        }

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], masker: BrainMasker) -> NormativeModel:
        mean = masker.expand_right_half(np.array(arrays["mean"], np.float32))
        std = masker.expand_right_half(np.array(arrays["deviation"], np.float32))
        return NormativeModel(np.pad(mean, ((0, len(std) - len(mean)), (0, 0))), std)
