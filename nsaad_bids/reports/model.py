"""The model's report."""

import math
from typing import Any

lazy import numpy as np

from nsaad_bids.model.conformal import compute_conformal_p_value, compute_score_threshold
from nsaad_bids.reports.rendering import render_template
lazy from nsaad_bids.model.model import Model
lazy from nsaad_bids.reports.slices import draw_heat_map, draw_label_map

# The colour scale of the asymmetry map ends here, so that a few extreme voxels do not flatten it.
ASYMMETRY_PERCENTILE = 99.5


def render_model_page(model: Model) -> str:
    atlas = model.atlas
    asymmetry = supervoxels = None
    if "normal_asymmetry" in model.arrays:
        values = np.abs(model.arrays["normal_asymmetry"], dtype=np.float32) * atlas.brain
        max_value = float(np.percentile(values[atlas.brain], ASYMMETRY_PERCENTILE)) or 1.0
        asymmetry = {"images": draw_heat_map(atlas.to_volume(values), max_value, atlas), "max": max_value}
    if "supervoxels" in model.arrays:
        labels = np.asarray(model.arrays["supervoxels"])
        supervoxels = {"images": draw_label_map(atlas.to_volume(labels), atlas), "count": int(labels.max())}
    return render_template(
        "model.html",
        model=describe_model(model),
        controls=model.controls,
        excluded_controls=model.left_out,
        calibration=_build_calibration_curve(model),
        asymmetry=asymmetry,
        supervoxels=supervoxels,
    )


def describe_model(model: Model) -> dict[str, Any]:
    """Return the properties that pages state. They are stored with each scan's figures."""
    config = model.config
    return {
        "id": model.id,
        "method": config.method,
        "percentile": config.percentile,
        "registration": config.registration,
        "engine": config.engine,
        "template": model.atlas.space,
        "false_alarm_rate": config.false_alarm_rate,
        "scan_count": len(model.controls),
        "subject_count": len({control.subject_id for control in model.controls}),
        "max_control_score": max(model.calibration, default=None),
    }


def _build_calibration_curve(model: Model) -> dict[str, Any] | None:
    """Return the p-value just above each control's score, and the score that a finding must exceed."""
    scores, rate = model.calibration, model.config.false_alarm_rate
    if not scores or rate is None:
        return None
    steps = [(score, compute_conformal_p_value(math.nextafter(score, math.inf), scores)) for score in scores]
    threshold = compute_score_threshold(scores, rate)
    return {"steps": steps, "rate": rate, "threshold": threshold if math.isfinite(threshold) else None}
