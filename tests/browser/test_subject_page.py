"""The subject's page and the model's report, on synthetic heads that the real detector has processed."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from nsaad_bids.cohort.entries import build_entries
from nsaad_bids.derivatives.status import read_stored_records
from nsaad_bids.methods.registry import METHODS
from nsaad_bids.model.config import ModelConfig
from nsaad_bids.model.model import ExcludedControl
from nsaad_bids.reports.display_volume import build_display_volume
from nsaad_bids.reports.figures import build_figures
from nsaad_bids.reports.model import describe_model, render_model_page
from nsaad_bids.reports.scan_images import HeatMap, ScanImages
from nsaad_bids.reports.subject import read_figures, render_subject_page
from tests.browser.conftest import press_keys, wait_until
from tests.fixtures.cohort import MARKUP

# The mean horizontal position of a canvas's cyan pixels, from 0 to 1, and their number.
MEASURE_OUTLINE = """canvas => {
  const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let sum = 0, count = 0;
  for (let index = 0; index < data.length; index += 4) {
    if (data[index + 2] - data[index] > 150) (sum += (index / 4) % width), count++;
  }
  return [count && sum / count / width, count];
}"""
READ_GRAY = """(canvas, x) =>
  canvas.getContext("2d").getImageData(x * canvas.width, canvas.height / 2, 1, 1).data[0]"""


@pytest.fixture
def open_html(open_page, tmp_path):
    def open_text(text):
        (tmp_path / "page.html").write_text(text, "utf-8")
        return open_page(tmp_path / "page.html")

    return open_text


@pytest.fixture
def entry(finished):
    return build_entries(read_stored_records(finished.out, finished.bids, "sub-01"), {})[0]


def get_axial_canvas(page):
    return page.locator(".viewer[data-loaded] .plane[data-axis='2'] canvas").first


def assert_lesion_is_drawn_on_side(page, side):
    letter = side[0].upper()
    assert f"on the {side}" in page.locator(".result").first.inner_text()
    figures = page.locator(".slice:has(path.finding)", has_text="L").all()
    assert len(figures) >= 5
    for figure in figures:
        x, labels = (
            figure.locator("path.finding").first.bounding_box()["x"],
            figure.locator(".edge-label").all(),
        )
        assert min(labels, key=lambda label: abs(label.bounding_box()["x"] - x)).inner_text() == letter

    canvas, labels = get_axial_canvas(page), page.locator(".plane[data-axis='2'] .edge-label")
    position, _ = canvas.evaluate(MEASURE_OUTLINE)
    press_keys(page, "h")
    assert labels.all_inner_texts()[position > 0.5] == letter
    lesion_gray = canvas.evaluate(READ_GRAY, position)
    press_keys(page, "m")
    assert labels.all_inner_texts()[position > 0.5] != letter
    assert lesion_gray < canvas.evaluate(READ_GRAY, position) / 2


@pytest.mark.parametrize(("subject", "side"), [("sub-01", "left"), ("sub-02", "right")])
def test_lesion_is_drawn_by_the_label_of_its_side(examined, open_page, subject, side):
    """sub-01 is stored in RAS order, and sub-02 in PSL."""
    assert_lesion_is_drawn_on_side(open_page(examined.out / f"{subject}.html"), side)


def test_deleted_figures_are_rebuilt_from_the_outputs(cohort, open_page, summarise):
    shutil.rmtree(cohort.out / "sub-02/figures")
    summarise()
    assert_lesion_is_drawn_on_side(open_page(cohort.out / "sub-02.html"), "right")
    page = open_page(cohort.out / "summary.html")
    page.click("[data-scan=sub-02_ses-2]")
    assert page.locator("#detail .strip .slice").count() == 4 and page.locator("#cohort .slice").count() == 8


def test_viewer_steps_zooms_and_hides_outlines(examined, open_page):
    page = open_page(examined.out / "sub-01.html")
    canvas, slider = get_axial_canvas(page), page.get_by_label("Axial slice").last
    _, outline_length = canvas.evaluate(MEASURE_OUTLINE)
    assert canvas.bounding_box()["height"] > 400 and "candidate" in page.inner_text(".viewer .legend")
    start, image = int(slider.input_value()), canvas.evaluate("canvas => canvas.toDataURL()")
    press_keys(page, "ArrowRight")
    assert int(slider.input_value()) == start + 1 and canvas.evaluate("canvas => canvas.toDataURL()") != image
    slider.fill("5")
    assert canvas.evaluate(MEASURE_OUTLINE)[1] == 0
    page.get_by_role("button", name="Finding 1").click()
    assert int(slider.input_value()) == start and "left side" in page.inner_text(
        ".plane[data-axis='0'] output"
    )
    press_keys(page, "p")
    wait_until(lambda: canvas.evaluate("canvas => canvas.toDataURL()") != image)
    press_keys(page, "p", "+", "+", "+")
    assert canvas.evaluate(MEASURE_OUTLINE)[1] > 1.6 * outline_length
    press_keys(page, "o")
    assert canvas.evaluate(MEASURE_OUTLINE)[1] == 0 and not page.locator("path.finding").first.is_visible()
    page.get_by_role("link", name="Summary").click()
    assert page.inner_text("#detail h3") == "sub-01"


def test_clear_scan_shows_no_finding(examined, open_page):
    page = open_page(examined.out / "sub-03.html")
    assert page.inner_text(".result").startswith("No finding (p = ")
    assert page.locator("path.candidate").count() and not page.locator("path.finding").count()


def test_reasons_and_warnings_stay_text(examined, entry, open_page, open_html):
    assert open_page(examined.out / "sub-04.html").inner_text(".result") == "Not examined: the file is empty."
    failed = replace(entry, record=entry.record.with_status("failed", MARKUP))
    entry.digest.qc_warnings[:] = [MARKUP]
    page = open_html(render_subject_page(MARKUP, [(failed, None), (entry, None)]))
    assert page.inner_text("h1") == page.inner_text(".notice") == MARKUP and not page.locator("img").count()
    assert MARKUP in page.locator(".result").first.inner_text() and "has no figures" in page.inner_text(
        "main"
    )


def test_nothing_outside_the_intracranial_mask_reaches_a_figure(result):
    """Not in any contrast or map, and not where a user's mask covers the whole head."""
    images = ScanImages.from_detection(result.detection, result.model)
    t1w, outside = images.contrasts["T1w"], ~images.intracranial_mask.data
    noise = np.random.default_rng(0).random(outside.shape, np.float32) * outside

    def serialize_figures(volume):
        changed = replace(
            images,
            contrasts={"T1w": volume, "FLAIR": volume},
            labels=images.labels.with_data(np.ones_like(images.labels.data)),
            heat_map=HeatMap("Score", volume, (0.05, 1.0)),
        )
        display = build_display_volume(changed)
        return json.dumps([build_figures(display, [1], []), display.draw_overview([1])])

    expected = serialize_figures(t1w.with_data(t1w.data * ~outside))
    assert outside.sum() > 10_000 and expected.count("data:image") > 25
    assert serialize_figures(t1w.with_data(t1w.data + noise)) == expected


def test_each_contrast_is_shown_under_the_outline(result, entry, open_html):
    images = ScanImages.from_detection(result.detection, result.model)
    t1w = images.contrasts["T1w"]
    images = replace(images, contrasts={"T1w": t1w, "FLAIR": t1w.with_data(1.5 - t1w.data)})
    figures = build_figures(build_display_volume(images), [1], [])
    entry = replace(entry, record=replace(entry.record, contrasts=("T1w", "FLAIR")))
    page = open_html(render_subject_page("sub-01", [(entry, figures)]))
    assert "The FLAIR image was rigidly registered" in page.inner_text(".methods")
    for contrast in ("T1w", "FLAIR"):
        assert page.locator(".slice:has(path.finding)", has_text=contrast).count() == 6
    canvas = get_axial_canvas(page)
    position, _ = canvas.evaluate(MEASURE_OUTLINE)
    press_keys(page, "h")
    t1w_gray = canvas.evaluate(READ_GRAY, position)
    page.get_by_role("button", name="FLAIR").click()
    wait_until(lambda: canvas.evaluate(READ_GRAY, position) > 2 * t1w_gray)


def test_page_stays_under_three_megabytes_with_every_result(entry):
    scan = (entry, read_figures(entry))
    page = render_subject_page("sub-01", [scan] * 40)
    assert 2.5e6 < len(page.encode()) < 3e6 and page.count('class="result"') == 40
    assert render_subject_page("sub-01", [scan] * 3).count('class="viewer"') == 3


@pytest.mark.parametrize(
    ("config", "phrase", "references"),
    [
        (
            ModelConfig(false_alarm_rate=0.1),
            "p ≤ 0.1 were kept",
            ["native image space", "Fonov", "Schölkopf", "U-Net"],
        ),
        (
            ModelConfig("nsaad", "affine", "elastix", None),
            "supervoxels in native space",
            ["EMBC", "N4ITK", "Fonov", "elastix", "Schölkopf"],
        ),
        (
            ModelConfig("saad", "deformable", "ants", None),
            "supervoxels in template space",
            ["ISBI", "N4ITK", "Fonov", "diffeomorphic", "Schölkopf"],
        ),
        (
            ModelConfig("autoencoder", "affine", "fast", None, 90),
            "90th percentile",
            ["EMBC", "N4ITK", "Fonov"],
        ),
        (ModelConfig("unlisted", "affine", "fast", None), "with the N-SAAD method of", ["Fonov"]),
    ],
)
def test_methods_paragraph_follows_the_model(
    entry, model, open_html, monkeypatch, config, phrase, references
):
    monkeypatch.setitem(METHODS, "unlisted", METHODS["nsaad"])
    figures = read_figures(entry) | {"model": describe_model(replace(model, config=config))}
    page = open_html(render_subject_page("sub-01", [(entry, figures)]))
    paragraph, listed = page.inner_text(".methods p"), page.locator(".methods li").all_inner_texts()
    assert phrase in paragraph and "20 healthy controls" in paragraph
    assert ("has no p-values" in page.inner_text(".lead")) == (config.false_alarm_rate is None)
    for number, (reference, word) in enumerate(zip(listed, references, strict=True), start=1):
        assert word in reference and reference.startswith(f"[{number}]") and f"[{number}]" in paragraph


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda mask: np.roll(mask, 1, axis=1), "Edited mask: 1 lesion"),
        (np.zeros_like, "The edited mask is empty"),
    ],
)
def test_edited_mask_claims_no_detection(cohort, summarise, open_page, change, expected):
    cohort.edit_mask("sub-01", change)
    summarise()
    page = open_page(cohort.out / "sub-01.html")
    assert page.inner_text(".result").startswith(expected)
    assert "by hand" in page.inner_text(".methods") and "detected" not in page.inner_text(".methods")
    assert bool(get_axial_canvas(page).evaluate(MEASURE_OUTLINE)[1]) == ("1 lesion" in expected)


def test_model_report_lists_controls_and_threshold(model, open_html):
    page = open_html(render_model_page(replace(model, left_out=(ExcludedControl("sub-99", MARKUP),))))
    assert page.inner_text(".result") == "Trained on 20 scans of 20 subjects, with 1 excluded."
    assert f"must score over {model.calibration[-1]:.2f}" in page.inner_text(".lead")
    assert page.locator("td").all_inner_texts() == ["sub-99", MARKUP]
    assert page.locator(".names li").count() == page.locator(".chart circle").count() == 20
    assert page.locator(".strip").count() == 2


def test_model_without_calibration_or_maps_has_a_report(model, open_html):
    controls = tuple(replace(control, score=None) for control in model.controls)
    config = ModelConfig("autoencoder", false_alarm_rate=None, percentile=85)
    page = open_html(render_model_page(replace(model, config=config, controls=controls, arrays={})))
    assert "not calibrated" in page.inner_text("main") and page.locator(".names li").count() == 20
