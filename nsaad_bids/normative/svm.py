"""One linear one-class SVM for each supervoxel, on the histogram of the values inside it."""

import numpy as np
lazy from sklearn import config_context
lazy from sklearn.svm import OneClassSVM

# The paper's upper bound on the fraction of controls outside the decision boundary.
NU = 0.1
# Histograms of healthy brains differ so little that scikit-learn's 1e-3 would stop before the optimum.
TOLERANCE = 1e-6


def assign_bins(values: np.ndarray, low: float, high: float, bin_count: int) -> np.ndarray:
    """Return the uint8 bin index of each value. Values outside [`low`, `high`] go to the end bins."""
    return np.clip((values - low) * (bin_count / (high - low)), 0, bin_count - 1).astype(np.uint8)


def compute_histograms(
    bin_indices: np.ndarray, labels: np.ndarray, label_count: int, bin_count: int
) -> np.ndarray:
    """Return shape (label_count, bin_count). Row n, for label n + 1, sums to 1, or to 0 if it is empty."""
    flat_indices = labels.astype(np.intp) * bin_count + bin_indices
    counts = np.bincount(flat_indices.ravel(), minlength=(label_count + 1) * bin_count)
    counts = counts.reshape(-1, bin_count)[1:]
    return (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)).astype(np.float32)


def fit_svms(control_histograms: np.ndarray, nu: float = NU) -> tuple[np.ndarray, np.ndarray]:
    """Fit a linear one-class SVM (Schölkopf's nu formulation) for each label.

    Parameters
    ----------
    control_histograms : ndarray, shape (control_count, label_count, bin_count)
    nu : float
        The upper bound on the fraction of training outliers.

    Returns
    -------
    weights : ndarray, shape (label_count, bin_count)
    offsets : ndarray, shape (label_count,)
        Both are divided by ``nu * control_count``, so that margins do not grow with the sample.
    """
    control_count, label_count, bin_count = control_histograms.shape
    weights, offsets = np.empty((label_count, bin_count)), np.empty(label_count)
    with config_context(assume_finite=True, skip_parameter_validation=True):
        for index in range(label_count):
            svm = OneClassSVM(kernel="linear", nu=nu, gamma=1.0, tol=TOLERANCE)
            svm.fit(control_histograms[:, index])
            weights[index], offsets[index] = svm.coef_[0], svm.offset_[0]
    return weights / (nu * control_count), offsets / (nu * control_count)


def compute_margins(histograms: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the negated decision function, positive for outliers, of shape (..., label_count, bin_count)."""
    return offsets - np.einsum("...lb,lb->...l", histograms, weights)
