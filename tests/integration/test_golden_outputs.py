import json
from pathlib import Path

import nibabel as nb
import numpy as np
import pytest

import nsaad_bids
from nsaad_bids.model.config import ModelConfig
from nsaad_bids.model.manifest import BUILTIN_MODEL
from nsaad_bids.version import PIPELINE_VERSION
from tests.fixtures import golden

# Immutable: trained by release 0.1.0 on three synthetic heads, on a 6 mm grid. `expected` holds a synthetic
# input, and the mask and scores that release 0.1.0 computed from it.
FORMAT_1_MODEL = Path(__file__).parents[1] / "fixtures" / "model_of_format_1"
# The model is the same, but the preprocessing is no longer that release's.
FORMAT_1_SCORE_TOLERANCE, FORMAT_1_MIN_DICE = 0.05, 0.8


def test_results_change_only_with_the_pipeline_version():
    advice = "increment PIPELINE_VERSION and run: python -m tests.fixtures.golden"
    stored_version, expected = golden.load_golden_outputs()
    assert stored_version == PIPELINE_VERSION, advice
    actual = golden.compute_outputs()
    assert actual.keys() == expected.keys()
    assert golden.list_changed_outputs(actual, expected) == [], advice


def test_golden_comparison_detects_shifted_mask_and_scaled_score():
    _, expected = golden.load_golden_outputs()
    actual = expected | {
        "large_cavity_mask": np.roll(expected["large_cavity_mask"], 1, axis=0),
        "healthy_scores": 1.03 * expected["healthy_scores"],
    }
    assert set(golden.list_changed_outputs(actual, expected)) == {"large_cavity_mask", "healthy_scores"}


def test_builtin_model_is_calibrated_for_current_pipeline():
    model = nsaad_bids.load_model(BUILTIN_MODEL)
    assert model.pipeline_version == PIPELINE_VERSION, "run: python scripts/build_model.py IXI_TRAIN"
    assert model.config == ModelConfig()
    assert len(model.calibration) >= 100
    assert sum(path.stat().st_size for path in BUILTIN_MODEL.iterdir()) < 15e6


def test_format_1_model_reproduces_its_release():
    expected = json.loads((FORMAT_1_MODEL / "expected/scores.json").read_text())
    expected_mask = np.asarray(nb.load(FORMAT_1_MODEL / "expected/mask.nii.gz").dataobj) > 0
    result = nsaad_bids.detect(FORMAT_1_MODEL / "expected/input_T1w.nii.gz", FORMAT_1_MODEL)
    assert result.model.id == expected["model_id"]
    assert result.score == pytest.approx(expected["score"], rel=FORMAT_1_SCORE_TOLERANCE)
    assert result.p_value == expected["p_value"]
    sides = [finding.side for finding in result.findings if finding.volume_ml > 0.1]
    assert sides == [row["side"] for row in expected["findings"]]
    mask = np.asarray(result.mask.dataobj) > 0
    assert 2 * np.sum(mask & expected_mask) / (mask.sum() + expected_mask.sum()) >= FORMAT_1_MIN_DICE
