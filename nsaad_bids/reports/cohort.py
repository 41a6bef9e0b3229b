"""The cohort's review page, in its self-contained and its served form."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from nsaad_bids.cohort.entries import CohortEntry
from nsaad_bids.derivatives.ratings import Rating
from nsaad_bids.derivatives.schema import FAILED, MISSING, NO_T1W, OK, ORPHANED, REFUSED
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.reports.formatting import combine_lateralities, format_count
from nsaad_bids.reports.rendering import render_template
from nsaad_bids.reports.slices import draw_heat_map
from nsaad_bids.reports.subject import select_final_findings

ScanData = dict[str, Any]
GROUND_TRUTH_COLUMNS = ("dice", "truth_ml", "detected")
STATUS_PHRASES = {
    REFUSED: "refused",
    FAILED: "failed",
    MISSING: "missing",
    ORPHANED: "no longer in the input",
    NO_T1W: "without a T1w",
}


@dataclass(frozen=True, eq=False)
class OverlapFigure:
    space: str
    values: Volume
    max_label: str
    """The meaning of the highest value, such as "3 of 20 subjects"."""


def build_scan_data(entry: CohortEntry, groups: Mapping[str, str], row: Mapping[str, Any]) -> ScanData:
    """Return what the page's scripts know of one scan. Its count, volume and side are of the final mask.

    `groups` holds the cells of --report-columns, and `row` the scan's `GROUND_TRUTH_COLUMNS`, if any.
    """
    record, consensus = entry.record, entry.rating
    findings = select_final_findings(entry) if record.ok else []
    volume_ml = sum(each["volume_ml"] for each in findings) if consensus.is_amended else record.volume_ml
    return {
        "scan": entry.name,
        "page": entry.paths.page.name if record.sources else None,
        "status": record.status,
        "reason": record.reason,
        "is_ratable": record.status in (OK, REFUSED, FAILED),
        "included": entry.included,
        "qc_warnings": entry.digest.qc_warnings if record.ok else [],
        "finding_count": len(findings) if record.ok else None,
        "volume_ml": volume_ml if record.ok else None,
        "side": combine_lateralities([each["side"] for each in findings]),
        "p_value": record.p_value if record.ok else None,
        "match": record.match,
        "edited": bool(record.edited),
        "edited_by": record.edited_by,
        "mask_checksum": record.mask_checksum or "",
        "outlines_checksum": record.outlines_checksum or "",
        "input_checksum": record.input_checksum or "",
        "consensus": {
            "review": consensus.review,
            "dropped": consensus.dropped,
            "added": consensus.added,
            "ratings": [_serialize_rating(rating) for rating in consensus.ratings],
        },
        "rating_history": [_serialize_rating(rating) for rating in consensus.all_ratings],
        "groups": groups,
    } | {column: row.get(column) for column in GROUND_TRUTH_COLUMNS}


def render_cohort_page(
    scans: Sequence[ScanData],
    overlaps: Sequence[OverlapFigure],
    notices: Sequence[str],
    file_names: Sequence[str],
    *,
    details: Sequence[Mapping[str, Any]] = (),
    server: Mapping[str, Any] | None = None,
) -> str:
    """Render the self-contained page with each scan's `details`, or the served page if `server` is given."""
    overlap_images = [
        (overlap, draw_heat_map(overlap.values, max_value, load_builtin_atlas()))
        for overlap in overlaps
        if (max_value := float(overlap.values.data.max()))
    ]
    return render_template(
        "review.html" if server else "summary.html",
        status_sentence=_format_status_sentence(scans),
        ground_truth_sentence=format_ground_truth_sentence(scans),
        scans=scans,
        details=details,
        server=server,
        overlap_images=overlap_images,
        notices=notices,
        file_names=file_names,
    )


def format_ground_truth_sentence(scans: Sequence[ScanData]) -> str | None:
    scored = [scan for scan in scans if scan["dice"] is not None]
    if not scored:
        return None
    detected_count, dice = sum(scan["detected"] for scan in scored), fmean(scan["dice"] for scan in scored)
    lesions = format_count(len(scored), "true lesion")
    return f"Detected {detected_count:,} of {lesions}, with a mean Dice of {dice:.2f}."


def _format_status_sentence(scans: Sequence[ScanData]) -> str:
    if not scans:
        return "No scans but the model's controls."
    counts = Counter(
        STATUS_PHRASES.get(scan["status"], "with findings" if scan["finding_count"] else "with none")
        for scan in scans
    )
    phrases = ("with findings", "with none", *STATUS_PHRASES.values())
    parts = [f"{counts[phrase]:,} {phrase}" for phrase in phrases if counts[phrase]]
    return f"{format_count(len(scans), 'scan')}: {', '.join(parts)}."


def _serialize_rating(rating: Rating) -> dict[str, Any]:
    dropped, added = rating.amendments
    return {
        # Tables escape a name that looks like a formula. The page compares it with the name as typed.
        "rater": re.sub(r"^'(?=[=+\-@])", "", rating.rater),
        "mark": rating.mark,
        "dropped": dropped,
        "added": added,
        "marked_at": rating.marked_at,
        "mask_checksum": rating.mask_checksum,
        "outlines_checksum": rating.outlines_checksum,
        "settles": rating.settles,
    }
