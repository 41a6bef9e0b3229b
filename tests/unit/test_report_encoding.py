import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from nsaad_bids.derivatives.digest import ScanDigest
from nsaad_bids.reports.digest import select_thumbnails
from nsaad_bids.reports.editor_data import decode_runs, encode_runs
from nsaad_bids.reports.formatting import format_result_sentence
from nsaad_bids.reports.slices import scale_to_uint8, trace_outline


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)))
def test_outline_encloses_exactly_its_mask(mask):
    crossings = np.zeros((mask.shape[0], mask.shape[1] + 1), int)
    for command, first, second in re.findall(r"([Mhv])(-?\d+) ?(\d*)", trace_outline(mask)):
        if command == "M":
            x, y = int(first), int(second)
        elif command == "h":
            x += int(first)
        else:
            crossings[slice(*sorted((y, y + int(first)))), x] -= np.sign(int(first))
            y += int(first)
    assert np.array_equal(crossings.cumsum(axis=1), np.pad(mask, ((0, 0), (0, 1))))


@given(arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=6)))
def test_run_length_encoding_round_trips(mask):
    assert np.array_equal(decode_runs(encode_runs(np.flatnonzero(mask)), mask.shape), mask)


def test_scale_to_uint8_clips_nonfinite_values():
    values = np.array([np.nan, -np.inf, -5, 10, 20, 30, np.inf])
    assert scale_to_uint8(values, 10, 30).tolist() == [0, 0, 0, 0, 127, 255, 255]


def test_thumbnail_limit_drops_images_but_no_finding():
    image = {"source": "x" * 600, "outlines": {"1": "M0 0"}}
    digest = ScanDigest(
        [{"label": label, "picture": image} for label in (1, 2)], [], {}, overview=[image] * 4
    )
    assert select_thumbnails(digest, 10**6) == {"findings": digest.findings, "overview": digest.overview}
    assert select_thumbnails(digest, 100) == {
        "findings": [{"label": label, "picture": None} for label in (1, 2)],
        "overview": [image],
    }


@pytest.mark.parametrize(
    ("findings", "p_value", "origin", "expected"),
    [
        ([("left", 84.24)], 1 / 112, "automatic", "1 finding on the left, 84.2 ml (p = 0.009)."),
        ([("right", 0.312)], 0.0002, "automatic", "1 finding on the right, 0.31 ml (p = 0.0002)."),
        ([("left", 2), ("right", 1)], None, "automatic", "2 findings on both sides, 3.0 ml in all."),
        ([], 0.4, "automatic", "No finding (p = 0.400)."),
        ([], 0.01, "amended", "No finding after review."),
        ([("left", 5)], None, "edited", "Edited mask: 1 lesion on the left, 5.0 ml."),
        ([], None, "edited", "The edited mask is empty."),
    ],
)
def test_result_sentence(findings, p_value, origin, expected):
    findings = [{"side": side, "volume_ml": volume_ml} for side, volume_ml in findings]
    assert format_result_sentence(findings, p_value, origin) == expected
