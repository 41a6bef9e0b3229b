import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nsaad_bids.model.conformal import compute_conformal_p_value, compute_score_threshold


@given(st.integers(3, 200), st.floats(0.005, 0.5), st.integers(0, 1000))
def test_exchangeable_scores_exceed_threshold_at_the_false_alarm_rate(subject_count, rate, seed):
    scores = np.random.default_rng(seed).gamma(4, size=subject_count + 1)
    is_flagged = [
        score > compute_score_threshold(np.sort(np.delete(scores, index)), rate)
        for index, score in enumerate(scores)
    ]
    assert rate - 1 / (subject_count + 1) < np.mean(is_flagged) <= rate + 1e-9


@given(st.integers(3, 200), st.floats(0.005, 0.5), st.integers(0, 12))
def test_threshold_and_p_value_agree_on_tied_scores(subject_count, rate, score):
    calibration = np.sort(np.random.default_rng(subject_count).integers(0, 12, subject_count))
    p_value = compute_conformal_p_value(score, calibration)
    assert p_value == (1 + np.sum(calibration >= score)) / (subject_count + 1)
    assert (score > compute_score_threshold(calibration, rate)) == (p_value <= rate + 1e-9)
