"""Convert cohort entries into the data that pages are rendered from, and keep the subject pages current."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from nsaad_bids.cohort.entries import Cohort, CohortEntry, build_entries
from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.derivatives.ratings import read_stored_ratings
from nsaad_bids.derivatives.schema import CONTROL
from nsaad_bids.derivatives.status import read_stored_records
from nsaad_bids.derivatives.writer import lock_subject
from nsaad_bids.files import TEMPORARY_PREFIX, hash_json, write_file
from nsaad_bids.version import __version__
lazy from nsaad_bids.cohort.overlap import OverlapMap
lazy from nsaad_bids.methods.detection import DetectionResult
lazy from nsaad_bids.reports.cohort import (
    OverlapFigure,
    build_scan_data,
    format_ground_truth_sentence,
    render_cohort_page,
)
lazy from nsaad_bids.reports.digest import select_thumbnails
lazy from nsaad_bids.reports.formatting import format_count
lazy from nsaad_bids.reports.subject import (
    Figures,
    build_detection_figures,
    read_figures,
    rebuild_figures,
    render_subject_page,
)

logger = logging.getLogger(__name__)

# For the whole cohort page. It holds every thumbnail of 2,000 scans with a few findings each.
MAX_THUMBNAIL_BYTES = 80_000_000


def serialize_scan_figures(result: DetectionResult) -> str:
    return json.dumps(build_detection_figures(result.detection, result.model))


def render_subject(subject: str, entries: Sequence[CohortEntry]) -> str:
    """Hold the subject's lock."""
    scans = [(entry, _load_figures(entry, is_locked=True) if entry.record.ok else None) for entry in entries]
    return render_subject_page(subject, scans)


def render_cohort(
    cohort: Cohort,
    rows: Sequence[dict[str, Any]],
    overlaps: Mapping[str, OverlapMap],
    file_names: Sequence[str],
) -> str:
    scans, details = [], []
    for entry, row in zip(cohort.entries, rows, strict=True):
        if entry.record.status != CONTROL:
            groups = cohort.participant_columns.get(entry.scan.entities["sub"], {})
            scans.append(build_scan_data(entry, groups, row))
            details.append(build_scan_details(entry, MAX_THUMBNAIL_BYTES // len(rows)))
    if sentence := format_ground_truth_sentence(scans):
        logger.info("%s", sentence)
    overlap_figures = [
        OverlapFigure(
            space, each.lesion_counts, f"{each.max_count:,} of {format_count(each.subject_count, 'subject')}"
        )
        for space, each in overlaps.items()
    ]
    return render_cohort_page(scans, overlap_figures, cohort.notices, file_names, details=details)


def build_scan_details(entry: CohortEntry, max_bytes: int = MAX_THUMBNAIL_BYTES) -> dict[str, Any]:
    """Return the scan's findings and thumbnails. A digest without thumbnails takes those of the figures."""
    if not entry.record.ok:
        return {"findings": [], "overview": []}
    digest = entry.digest
    if not digest.overview and (figures := _load_figures(entry, needs_thumbnails=True)):
        pairs = zip(digest.findings, figures["thumbnails"], strict=True)
        findings = [finding | {"picture": thumbnail} for finding, thumbnail in pairs]
        digest = replace(digest, findings=findings, overview=figures["overview"])
    return select_thumbnails(digest, max_bytes)


def _load_figures(
    entry: CohortEntry, *, needs_thumbnails: bool = False, is_locked: bool = False
) -> Figures | None:
    """Return the stored figures, after rebuilding them if an edit or a deletion has removed them."""
    stored = read_figures(entry)
    if stored and ("thumbnails" in stored or not needs_thumbnails):
        return stored
    if figures := rebuild_figures(entry):
        figures = (stored or {}) | figures
        with nullcontext() if is_locked else lock_subject(entry.paths):
            write_file(entry.paths.figures, json.dumps(figures))
    return figures


def update_subject_page(paths: DerivativePaths) -> None:
    """Render the page of this scan's subject from the stored records, unless it is current."""
    if not paths.directory.exists():
        return
    input_root = paths.scan.path.parents[paths.scan.source.count("/")]
    with lock_subject(paths):
        statuses = read_stored_records(paths.output_directory, input_root, paths.scan.subject)
        entries = build_entries(statuses, read_stored_ratings(paths.output_directory))
        if not entries:
            paths.page.unlink(missing_ok=True)
        elif not (_is_page_current(entries) and paths.page.exists()):
            _write_page(entries)


def write_subject_page(entries: Sequence[CohortEntry]) -> None:
    """Render the page of one subject from its entries, unless it is current."""
    entries = [entry for entry in entries if entry.record.sources]
    if entries and not _is_page_current(entries):
        with lock_subject(entries[0].paths):
            _write_page(entries)


def _compute_page_fingerprint(entries: Sequence[CohortEntry]) -> str:
    return hash_json([__version__, [entry.checksum for entry in entries]])


def _is_page_current(entries: Sequence[CohortEntry]) -> bool:
    with suppress(OSError):
        return entries[0].paths.page_fingerprint.read_text() == _compute_page_fingerprint(entries)
    return False


def _write_page(entries: Sequence[CohortEntry]) -> None:
    paths = entries[0].paths
    # Staged in the subject's directory, where the next holder of this lock removes what a kill leaves.
    staged_path = paths.figures.with_name(f"{TEMPORARY_PREFIX}page")
    write_file(staged_path, render_subject(paths.scan.subject, entries))
    paths.page_fingerprint.unlink(missing_ok=True)
    staged_path.replace(paths.page)
    write_file(paths.page_fingerprint, _compute_page_fingerprint(entries))
