"""A subject's page, rendered from each scan's record, ratings, tables and stored figures."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from markupsafe import Markup

from nsaad_bids.cohort.entries import CohortEntry
from nsaad_bids.derivatives.paths import get_sidecar_path
from nsaad_bids.errors import DatasetError, ScanFailed
from nsaad_bids.methods.registry import METHODS
from nsaad_bids.registration.engines import ENGINES
from nsaad_bids.reports.formatting import format_result_sentence
from nsaad_bids.reports.model import describe_model
from nsaad_bids.reports.rendering import render_template
from nsaad_bids.tabular import MISSING, read_table
lazy from nsaad_bids.methods.results import Detection
lazy from nsaad_bids.model.model import Model
lazy from nsaad_bids.reports.display_volume import build_display_volume, get_display_volume
lazy from nsaad_bids.reports.figures import build_figures
lazy from nsaad_bids.reports.scan_images import StoredImages

logger = logging.getLogger(__name__)

Figures = dict[str, Any]
# Stored figures of any other format are rebuilt.
FIGURES_FORMAT = 1
# With the page's styles and scripts, this keeps it under 3 MB.
MAX_SECTIONS_BYTES = 2_900_000


def build_detection_figures(detection: Detection, model: Model) -> Figures:
    labels = ([each.label for each in clusters] for clusters in (detection.findings, detection.candidates))
    figures = build_figures(get_display_volume(detection, model), *labels)
    return {"format": FIGURES_FORMAT, "model": describe_model(model), **figures}


def read_figures(entry: CohortEntry) -> Figures | None:
    """Return the stored figures, or None if they are missing, damaged or were rebuilt for another mask."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        figures, checksums = json.loads(entry.paths.figures.read_bytes()), _get_checksums(entry)
        if figures["format"] == FIGURES_FORMAT and figures.get("checksums", checksums) == checksums:
            return figures
    return None


def rebuild_figures(entry: CohortEntry) -> Figures | None:
    """Draw the figures and the thumbnails from the input and the outputs. None if one is unreadable."""
    try:
        display = build_display_volume(StoredImages(entry.paths, entry.record).read_scan_images())
    except (DatasetError, ScanFailed) as error:
        logger.debug("The figures of %s cannot be rebuilt: %s", entry.name, error)
        return None
    findings = entry.digest.findings
    finding_labels = [each["label"] for each in findings if not each["candidate"]]
    candidate_labels = [each["label"] for each in findings if each["candidate"]]
    return {
        "format": FIGURES_FORMAT,
        "checksums": _get_checksums(entry),
        "overview": display.draw_overview(finding_labels),
        "thumbnails": [display.draw_thumbnail(each["label"], each["candidate"]) for each in findings],
        **build_figures(display, finding_labels, candidate_labels),
    }


def select_final_findings(entry: CohortEntry) -> list[dict[str, Any]]:
    """Return the findings and candidates that are in the mask once the raters' amendments are applied."""
    return [
        each
        for each in entry.digest.findings
        if each["label"] in entry.rating.added
        or not (each["candidate"] or each["label"] in entry.rating.dropped)
    ]


def render_subject_page(subject: str, scans: Sequence[tuple[CohortEntry, Figures | None]]) -> str:
    """If the page would exceed its size limit, the last scans lose their viewers, and then their slices."""
    sections = [_render_section(*scan) for scan in scans]
    excess_bytes = sum(len(section.encode()) for section in sections) - MAX_SECTIONS_BYTES
    for has_slices in (True, False):
        for index in reversed(range(len(scans))):
            if excess_bytes > 0:
                smaller = _render_section(*scans[index], has_viewer=False, has_slices=has_slices)
                excess_bytes -= len(sections[index].encode()) - len(smaller.encode())
                sections[index] = smaller
    scan_names = [entry.name for entry, _ in scans]
    return render_template("subject.html", subject=subject, scan_names=scan_names, sections=sections)


def _render_section(
    entry: CohortEntry, figures: Figures | None, *, has_viewer: bool = True, has_slices: bool = True
) -> Markup:
    record = entry.record
    if not record.ok:
        return Markup(render_template("unexamined_scan.html", name=entry.name, record=record))
    model = (figures or {}).get("model") or _describe_recorded_model(entry)
    final_findings = select_final_findings(entry)
    styles = {
        str(each["label"]): "candidate" if each["candidate"] else "dropped" for each in entry.digest.findings
    }
    section = render_template(
        "scan.html",
        name=entry.name,
        record=record,
        consensus=entry.rating,
        result_sentence=format_result_sentence(final_findings, record.p_value, entry.origin),
        qc_warnings=entry.digest.qc_warnings,
        findings=_read_finding_rows(entry),
        styles=styles | {str(each["label"]): "finding" for each in final_findings},
        model=model,
        method=METHODS[model["method"]],
        engine=ENGINES.get(model["engine"]),
        figures=figures,
        has_viewer=has_viewer,
        has_slices=has_slices,
    )
    return Markup(section)


def _get_checksums(entry: CohortEntry) -> list[str | None]:
    return [entry.record.mask_checksum, entry.record.outlines_checksum]


def _describe_recorded_model(entry: CohortEntry) -> dict[str, Any]:
    """Return the keys of `describe_model`, with None for those that the scan's record does not hold."""
    record = entry.record
    unknown = ("percentile", "registration", "engine", "scan_count", "subject_count", "max_control_score")
    return dict.fromkeys(unknown) | {
        "id": record.model_id,
        "method": record.method,
        "template": record.template,
        "false_alarm_rate": record.false_alarm_rate,
    }


def _read_finding_rows(entry: CohortEntry) -> list[dict[str, Any]]:
    """Return the digest's findings and candidates, with the other columns of their tables."""
    rows: dict[Any, Any] = {}
    for image in (entry.paths.labels, entry.paths.candidates):
        with suppress(DatasetError):
            rows |= {row["index"]: row for row in read_table(get_sidecar_path(image, ".tsv"), "index")}
    findings = []
    for finding in entry.digest.findings:
        cells = {name: cell for name, cell in rows.get(str(finding["label"]), {}).items() if cell != MISSING}
        columns = {
            "regions": cells.get("regions", finding["region"]).split(";"),
            "score": float(cells["score"]) if "score" in cells else None,
        }
        for space in ("native", "template"):
            names = [f"{axis}_{space}_mm" for axis in "xyz"]
            columns[f"center_{space}_mm"] = [float(cells[name]) for name in names if name in cells]
        findings.append(finding | columns)
    return findings
