import numpy as np
from sklearn.svm import OneClassSVM

from nsaad_bids.normative.svm import assign_bins, compute_histograms, compute_margins, fit_svms


def test_histograms_match_numpy_with_clipped_tails():
    rng = np.random.default_rng(0)
    values, labels = rng.normal(2, 3, (8, 9, 10)), rng.integers(0, 4, (8, 9, 10), np.uint16)
    actual = compute_histograms(assign_bins(values, -1, 5, 12), labels, 4, 12)
    for label in (1, 2, 3):
        counts, _ = np.histogram(values[labels == label].clip(-1, 5), 12, (-1, 5))
        np.testing.assert_allclose(actual[label - 1], counts / counts.sum(), rtol=1e-6)
    assert not actual[3].any()


def test_margins_are_negated_scikit_learn_decision_function():
    rng = np.random.default_rng(1)
    concentrations = np.array([40, 20, 10, 5, 2, 1.0])
    controls, scans = rng.dirichlet(concentrations, (60, 3)), rng.dirichlet(concentrations, (50, 3))
    scans[0, 1] = concentrations[::-1] / concentrations.sum()
    actual = compute_margins(scans, *fit_svms(controls))
    for label in range(3):
        svm = OneClassSVM(kernel="linear", nu=0.1, tol=1e-6).fit(controls[:, label])
        np.testing.assert_allclose(actual[:, label], -svm.decision_function(scans[:, label]) / 6, atol=1e-9)
    assert actual[0, 1] == actual.max() > 0
    assert 0 < np.mean(actual > 0) < 0.25
