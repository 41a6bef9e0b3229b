"""Conformal p-values from the controls' scores, and the number of controls that a false-alarm rate needs.

A scan's score is its maximum over the whole brain, so the false-alarm rate is a family-wise error rate.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

from nsaad_bids.errors import ModelError

# A standard deviation needs two subjects, and a third is held out to be scored against them.
MIN_SUBJECT_COUNT = 3
# Absorbs the rounding of rate * (n + 1) where that product is mathematically an integer.
RANK_TOLERANCE = 1e-9


def compute_conformal_p_value(score: float, calibration_scores: Sequence[float]) -> float:
    """Return the probability that a subject exchangeable with the controls scores at least `score`.

    Parameters
    ----------
    score : float
        The score of a scan or of one of its findings.
    calibration_scores : sequence of float
        One cross-validated score for each of the n control subjects, in ascending order.

    Returns
    -------
    float
        (1 + number of calibration scores >= `score`) / (n + 1).
    """
    subject_count = len(calibration_scores)
    return (1 + subject_count - bisect_left(calibration_scores, score)) / (subject_count + 1)


def compute_score_threshold(calibration_scores: Sequence[float], false_alarm_rate: float) -> float:
    """Return the score above which the p-value is at most `false_alarm_rate`; infinity if none is."""
    rank = int(false_alarm_rate * (len(calibration_scores) + 1) + RANK_TOLERANCE)
    return float(calibration_scores[-rank]) if rank else math.inf


def compute_min_false_alarm_rate(subject_count: int) -> float:
    """Return the smallest attainable p-value, rounded up to four decimals so that it is a valid option."""
    return math.ceil(10**4 / (subject_count + 1)) / 10**4


def validate_control_count(subject_count: int, false_alarm_rate: float | None) -> None:
    """Raise `ModelError` if `subject_count` controls are too few for a model with this false-alarm rate."""
    advice = "Train on more controls, or run `participant` with no model of your own to use the built-in one"
    if subject_count < MIN_SUBJECT_COUNT:
        raise ModelError(
            f"a model needs at least {MIN_SUBJECT_COUNT} control subjects, and there are {subject_count}. "
            f"{advice}."
        )
    if false_alarm_rate is not None and 1 / (subject_count + 1) > false_alarm_rate:
        required_count = math.ceil(1 / false_alarm_rate - 1)
        raise ModelError(
            f"a false-alarm rate of {false_alarm_rate:g} needs at least {required_count} "
            f"control subjects, and there are {subject_count}. {advice}. Or accept more false alarms "
            f"with --false-alarm-rate {compute_min_false_alarm_rate(subject_count):g}."
        )
