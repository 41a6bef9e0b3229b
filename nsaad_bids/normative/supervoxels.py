"""Symmetric supervoxels of the atlas, each with a one-class SVM, for extensive lesions of low contrast."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nsaad_bids.imaging.filters import apply_gaussian_filter
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.normative.masker import BrainMasker
from nsaad_bids.normative.svm import assign_bins, compute_histograms, compute_margins, fit_svms
from nsaad_bids.normative.symmisf import run_symmisf, sample_grid_seeds

# About 3 ml for each supervoxel.
PAIR_COUNT = 330
SYMMISF_ITERATIONS = 10
# The WM intensity in SymmISF's bands. It is low, so that supervoxels are compact and similar in size.
BAND_WM_INTENSITY = 150
# Histograms cover z-scores from 0 to this value.
HISTOGRAM_MAX, BIN_COUNT = 4.0, 8
# A floor for the standard deviation of a supervoxel's margins, as a fraction of the median one.
MIN_STD_FRACTION = 0.7


@dataclass(frozen=True, eq=False)
class Supervoxels:
    """Mirror-symmetric supervoxel pairs. Per-supervoxel arrays have shape (2, pair_count): right, left."""

    pair_labels: np.ndarray
    """On the atlas grid. A supervoxel and its mirror image have the same label."""
    masker: BrainMasker

    @staticmethod
    def from_atlas(masker: BrainMasker) -> Supervoxels:
        """Partition the masker's atlas with SymmISF."""
        right_mask = masker.unmask(masker.is_right)
        band = BAND_WM_INTENSITY * apply_gaussian_filter(masker.atlas.head, 1.0)
        seeds = sample_grid_seeds(right_mask, PAIR_COUNT)
        labels = run_symmisf(np.stack([band, flip_left_right(band)]), right_mask, seeds, SYMMISF_ITERATIONS)
        return Supervoxels(np.maximum(labels, flip_left_right(labels)), masker)

    @cached_property
    def pair_count(self) -> int:
        return int(self.pair_labels.max())

    @cached_property
    def labels(self) -> np.ndarray:
        """A masked vector: the pair's label on the right, plus `pair_count` on the left, 0 on the midline."""
        pair_labels, is_right = self.masker.apply_mask(self.pair_labels), self.masker.is_right
        is_left = self.masker.flip_vector(is_right)
        return (pair_labels + self.pair_count * is_left) * (is_left != is_right) * (pair_labels > 0)

    @cached_property
    def size_weights(self) -> np.ndarray:
        """For each pair: 1, or less if it is smaller than average, since one sulcus could fill it."""
        sizes = np.bincount(self.labels, minlength=self.pair_count + 1)[1 : self.pair_count + 1]
        return np.sqrt(np.minimum(sizes / sizes.mean(), 1))

    def compute_cumulative_histograms(self, z_scores: np.ndarray) -> np.ndarray:
        """Return shape (2, pair_count, bin_count). Accumulation makes only high z-scores outliers."""
        bin_indices = assign_bins(z_scores, 0, HISTOGRAM_MAX, BIN_COUNT)
        histograms = compute_histograms(bin_indices, self.labels, 2 * self.pair_count, BIN_COUNT)
        return histograms.reshape(2, self.pair_count, BIN_COUNT).cumsum(axis=-1)

    def compute_maxima(self, vector: np.ndarray) -> np.ndarray:
        """Return the maximum of a masked vector in each supervoxel, or zero if that is higher."""
        maxima = np.zeros(2 * self.pair_count + 1, np.float32)
        np.maximum.at(maxima, self.labels, vector)
        return maxima[1:].reshape(2, self.pair_count)

    def broadcast_values(self, values: np.ndarray) -> np.ndarray:
        """Return the masked vector in which each voxel has its supervoxel's value."""
        return np.append(0, values).astype(np.float32).take(self.labels)


@dataclass(frozen=True, eq=False)
class SupervoxelSvms:
    """One SVM for each pair, scaled so that the controls' margins have mean 0 and deviation under 1."""

    weights: np.ndarray
    offsets: np.ndarray

    @staticmethod
    def fit(control_histograms: np.ndarray) -> SupervoxelSvms:
        """Train on shape (control_count, 2, pair_count, bin_count). Both sides of a pair train one SVM."""
        samples = control_histograms.reshape(-1, *control_histograms.shape[2:])
        weights, offsets = fit_svms(samples)
        margins = compute_margins(samples, weights, offsets)
        std = margins.std(axis=0)
        std = np.hypot(std, MIN_STD_FRACTION * np.median(std)) + 1e-6
        return SupervoxelSvms(weights / std[:, None], (offsets - margins.mean(axis=0)) / std)

    def compute_margins(self, histograms: np.ndarray) -> np.ndarray:
        """Return the standardized margin of each supervoxel. Higher is more abnormal."""
        return compute_margins(histograms, self.weights, self.offsets)
