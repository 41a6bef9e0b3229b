"""The rows of the table of findings, which the derivatives and the Python result share."""

from typing import Any

from nsaad_bids.methods.results import Finding

FINDING_COLUMN_NAMES = (
    *("index", "name", "side", "volume_ml"),
    *(f"{axis}_{space}_mm" for space in ("native", "template") for axis in "xyz"),
    *("regions", "intensity", "score", "p_value"),
)


def build_finding_row(finding: Finding, noun: str = "finding") -> dict[str, Any]:
    centres = {"native": finding.centre_native_mm, "template": finding.centre_template_mm}
    return {
        "index": finding.label,
        "name": f"{noun} {finding.label}",
        "side": finding.side,
        "volume_ml": finding.volume_ml,
        **{
            f"{axis}_{space}_mm": round(value, 1)
            for space, centre in centres.items()
            for axis, value in zip("xyz", centre, strict=True)
        },
        "regions": ";".join(finding.regions),
        "intensity": finding.intensity,
        "score": finding.score,
        "p_value": finding.p_value,
    }
