"""Format numbers and results as text, for the pages and the log."""

from collections.abc import Mapping, Sequence
from typing import Any

MISSING_VALUE = "\N{EN DASH}"
SIDE_PHRASES = {"left": "on the left", "right": "on the right", "both": "on both sides"}


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_number(value: float | None, decimals: int = 2) -> str:
    return MISSING_VALUE if value is None else f"{value:z.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def format_volume(volume_ml: float) -> str:
    return f"{volume_ml:.2g} ml" if volume_ml < 1 else f"{volume_ml:,.1f} ml"


def format_percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def format_p_value(p_value: float | None) -> str:
    """Use three decimals, or one significant digit below 0.001."""
    return f"{p_value:.1g}" if p_value and p_value < 0.001 else format_number(p_value, 3)


def combine_lateralities(sides: Sequence[str]) -> str | None:
    return None if not sides else sides[0] if len(set(sides)) == 1 else "both"


def format_result_sentence(findings: Sequence[Mapping[str, Any]], p_value: float | None, origin: str) -> str:
    """Describe a mask, given its findings' ``side`` and ``volume_ml``.

    `origin` is automatic, amended or edited. The p-value describes the automatic mask only.
    """
    prefix = {"automatic": "", "amended": "After review: ", "edited": "Edited mask: "}[origin]
    suffix = f" (p = {format_p_value(p_value)})" if p_value is not None and origin == "automatic" else ""
    side = combine_lateralities([finding["side"] for finding in findings])
    if side is None:
        empty = {"amended": "No finding after review", "edited": "The edited mask is empty"}
        return f"{empty.get(origin, 'No finding')}{suffix}."
    count = format_count(len(findings), "lesion" if origin == "edited" else "finding")
    volume = format_volume(sum(finding["volume_ml"] for finding in findings))
    return f"{prefix}{count} {SIDE_PHRASES[side]}, {volume}{' in all' * (len(findings) > 1)}{suffix}."
