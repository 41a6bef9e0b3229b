"""Build a scan's digest, with the thumbnails and the warnings that the review page shows."""

from typing import Any

from nsaad_bids.derivatives.digest import ScanDigest, build_finding_summary, encode_mask, serialize_digest
from nsaad_bids.derivatives.schema import ScanRecord
lazy from nsaad_bids.methods.detection import DetectionResult
lazy from nsaad_bids.methods.finding_table import build_finding_row
lazy from nsaad_bids.reports.display_volume import get_display_volume

# A p-value within this factor of the false-alarm rate could have fallen on the other side of it.
BORDERLINE_FACTOR = 2


def serialize_scan_digest(result: DetectionResult, record: ScanRecord) -> str:
    detection = result.detection
    thumbnails, overview = render_thumbnails(result)
    findings = [
        build_finding_summary(
            build_finding_row(finding), is_candidate=finding.label > len(detection.findings)
        )
        | {"picture": thumbnails.get(finding.label)}
        for finding in detection.findings + detection.candidates
    ]
    template_mask = encode_mask(result.template_mask_volume)
    uncovered_mask = encode_mask(result.template_unexamined_volume)
    return serialize_digest(
        ScanDigest(findings, list(record.qc_warnings), template_mask, uncovered_mask, overview)
    )


def render_thumbnails(result: DetectionResult) -> tuple[dict[int, Any], list[Any]]:
    """Return a thumbnail for the findings and candidates by label, and the thumbnails of the whole mask."""
    detection = result.detection
    display, labels = get_display_volume(detection, result.model), [each.label for each in detection.findings]
    thumbnails = {
        each.label: display.draw_thumbnail(each.label, is_candidate=each.label > len(labels))
        for each in detection.findings + detection.candidates
    }
    return thumbnails, display.draw_overview(labels)


def select_thumbnails(digest: ScanDigest, max_bytes: int) -> dict[str, Any]:
    """Return the findings and the overview, with the thumbnails that fit in `max_bytes`, and at least one."""
    overview: list[Any] = []
    for thumbnail in digest.overview:
        max_bytes -= _count_bytes(thumbnail)
        if max_bytes >= 0 or not overview:
            overview.append(thumbnail)
    findings = []
    for finding in digest.findings:
        max_bytes -= _count_bytes(finding["picture"])
        findings.append(finding if max_bytes >= 0 else finding | {"picture": None})
    return {"findings": findings, "overview": overview}


def _count_bytes(thumbnail: dict[str, Any] | None) -> int:
    return len(thumbnail["source"]) + sum(map(len, thumbnail["outlines"].values())) if thumbnail else 0


def list_qc_warnings(result: DetectionResult) -> list[str]:
    """Return the quality warnings, and the other reasons why the scan deserves a closer review."""
    warnings, rate = list(result.quality.warnings), result.model.config.false_alarm_rate
    if rate is None or result.p_value is None:
        return warnings
    # With few controls, even the clearest lesion has a p-value near the rate.
    min_borderline_p_value = max(rate / BORDERLINE_FACTOR, 1.5 / (len(result.model.calibration) + 1))
    if any(finding.p_value and finding.p_value > min_borderline_p_value for finding in result.findings):
        warnings.append("A finding only just passed the threshold.")
    if not result.findings and result.p_value <= BORDERLINE_FACTOR * rate:
        warnings.append("A candidate only just missed the threshold.")
    if {"left", "right"} <= {finding.side for finding in result.findings}:
        warnings.append("There are findings in both hemispheres.")
    return warnings
