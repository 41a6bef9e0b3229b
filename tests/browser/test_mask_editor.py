"""Drive each tool on an oblique, anisotropic scan in PSL order, and compare the saved file's voxels."""

import signal

import nibabel as nb
import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.spatial.transform import Rotation

from nsaad_bids.errors import OutputError
from nsaad_bids.workflows import edits, pages
from tests.browser.conftest import press_keys, wait_until
from tests.fixtures.cohort import POSTERIOR_SUPERIOR_LEFT
from tests.fixtures.stub_detector import FAINT_VALUE, LESION_VALUE

SCAN = "sub-01"
SHAPE, SPACING_MM = np.array([44, 50, 30]), np.array([2, 2.2, 2.5])
AFFINE = np.eye(4)
AFFINE[:3, :3] = Rotation.from_euler("xz", (10, 4), degrees=True).as_matrix() * SPACING_MM
AFFINE[:3, 3] = (0, -18, 12) - AFFINE[:3, :3] @ (SHAPE - 1) / 2
# Voxel indices, in RAS order.
LESION, SMALL_LESION, CANDIDATE = (10, 30, 15), (33, 8, 22), (32, 42, 8)
DARK_SPOT, OTHER_DARK_SPOT, HEALTHY = (30, 20, 10), (36, 20, 10), (16, 10, 6)
TISSUE_VALUE, DARK_VALUE = 150, 70
SCORE_RADIUS_MM, MAX_SCORE = 20, 2.0
AXIAL, CORONAL, SAGITTAL = 2, 1, 0


def to_image(data):
    return nb.Nifti1Image(data, AFFINE).as_reoriented(POSTERIOR_SUPERIOR_LEFT)


def compute_distances(voxel):
    """Return the world distance from `voxel` to each voxel of the stored file, in the file's own order."""
    image = to_image(np.zeros(SHAPE, np.uint8))
    points_mm = nb.affines.apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))
    return np.linalg.norm(points_mm - nb.affines.apply_affine(AFFINE, voxel), axis=-1)


def build_sphere(voxel, radius_mm):
    return compute_distances(voxel) <= radius_mm + 1e-6


AUTOMATIC = build_sphere(LESION, 9) | build_sphere(SMALL_LESION, 4)


def save_volume(data, path):
    nb.Nifti1Image(data, to_image(np.zeros(SHAPE, np.uint8)).affine).to_filename(path)


@pytest.fixture
def study(stub_study, monkeypatch):
    # The list's thumbnails are most of the cost of these tests, and other tests cover them.
    monkeypatch.setattr(pages, "rebuild_figures", lambda _: None)
    data = np.full(AUTOMATIC.shape, TISSUE_VALUE, np.int16)
    data[AUTOMATIC] = LESION_VALUE
    data[build_sphere(CANDIDATE, 5)] = FAINT_VALUE
    data[build_sphere(DARK_SPOT, 5) | build_sphere(OTHER_DARK_SPOT, 3)] = DARK_VALUE
    save_volume(data, stub_study.get_input(SCAN))
    stub_study.run("participant")
    save_volume(
        compute_score_map().astype(np.float32), stub_study.get_path(SCAN, "desc-anomaly_score.nii.gz")
    )
    return stub_study


def compute_score_map():
    return MAX_SCORE * np.clip(1 - compute_distances(LESION) / SCORE_RADIUS_MM, 0, 1)


class Editor:
    def __init__(self, page):
        self.page = page
        self.open_scan()

    def open_scan(self):
        self.page.click(f"[data-scan={SCAN}]")
        self.page.keyboard.press("Enter")
        self.page.wait_for_selector(f"#editor[data-scan={SCAN}]")

    def locate(self, voxel, axis=AXIAL):
        """Show the slice of `voxel`, and return its page position. The grid fills the canvas at zoom 1."""
        plane = self.page.locator(f".plane[data-axis='{axis}']")
        plane.locator("input").fill(str(voxel[axis]))
        box, axes = plane.locator("canvas").bounding_box(), [other for other in range(3) if other != axis]
        size = np.array([box["width"], box["height"]])
        offset_mm = ((voxel - (SHAPE - 1) / 2) * SPACING_MM)[axes] * (1, -1)
        return (box["x"], box["y"]) + size / 2 + offset_mm * min(size / (SHAPE * SPACING_MM)[axes])

    def click(self, voxel, axis=AXIAL):
        self.page.mouse.click(*self.locate(voxel, axis))

    def paint(self, voxel, radius_mm=3, axis=AXIAL, key="b"):
        self.page.keyboard.press(key)
        self.page.fill("#brush-radius", str(radius_mm))
        self.click(voxel, axis)

    def read_color(self, voxel):
        script = """(canvas, [x, y]) => {
          const { left, top } = canvas.getBoundingClientRect();
          return [...canvas.getContext("2d").getImageData(x - left, y - top, 1, 1).data.slice(0, 3)];
        }"""
        return self.page.locator(".plane[data-axis='2'] canvas").evaluate(script, self.locate(voxel).tolist())

    def wait_for_status(self, status):
        # The editor may have closed after the save.
        self.page.wait_for_selector(f"#editor-status[data-status={status}]", state="attached")


@pytest.fixture
def server(study, start_server):
    return start_server(study)


@pytest.fixture
def editor(server, open_page):
    return Editor(open_page(server.url, "Ann"))


def assert_saved(editor, study, expected):
    editor.wait_for_status("saved")
    np.testing.assert_array_equal(study.read_mask(SCAN), expected)


def test_viewer_links_planes_and_shows_left_on_the_left(study, server, open_page):
    save_volume(100.0 + 100 * AUTOMATIC, study.get_path(SCAN, "desc-preproc_FLAIR.nii.gz"))
    editor = Editor(open_page(server.url, "Ann"))
    page = editor.page
    editor.click(SMALL_LESION, CORONAL)
    x, y, z = np.rint(nb.affines.apply_affine(AFFINE, SMALL_LESION)).astype(int)
    assert x > 0 and page.inner_text(".coordinates") == f"{x}, {y}, {z} mm".replace("-", "\N{MINUS SIGN}")
    assert page.locator(".plane output").all_inner_texts() == ["23 of 30", "9 of 50", "34 of 44, right side"]
    assert page.locator(".plane .edge-label").all_inner_texts() == list("LRLRPA")

    press_keys(page, "h", "o")
    mirror_mm = nb.affines.apply_affine(AFFINE, LESION) * (-1, 1, 1)
    contralateral = np.rint(nb.affines.apply_affine(np.linalg.inv(AFFINE), mirror_mm)).astype(int)
    dark, bright = (editor.read_color(voxel) for voxel in (LESION, contralateral))
    assert max(dark) < 10 and min(bright) > 200
    press_keys(page, "m")
    assert [editor.read_color(voxel) for voxel in (LESION, contralateral)] == [bright, dark]
    assert page.locator(".plane .edge-label").all_inner_texts()[:2] == ["R", "L"]

    press_keys(page, "m", "p")
    wait_until(lambda: editor.read_color(LESION)[0] > 150)
    assert editor.read_color(contralateral) == bright and "Score" in page.inner_text(".heat-legend")
    press_keys(page, "p")
    page.get_by_label("Level").fill("200")
    assert editor.read_color(contralateral)[0] < 100
    press_keys(page, "c")
    wait_until(lambda: editor.read_color(LESION)[0] > editor.read_color(HEALTHY)[0] > 0)

    editor.click(LESION)
    start = editor.locate(LESION)
    press_keys(page, "+", "+", "+")
    page.mouse.click(*(start + 1.25**3 * (editor.locate(np.add(LESION, (5, 0, 0))) - start)))
    assert page.locator(".plane output").all_inner_texts()[1:] == ["31 of 50", "16 of 44, left side"]


def test_brush_and_eraser_save_exact_spheres_with_undo_and_redo(study, editor):
    page = editor.page
    editor.paint(HEALTHY, 5, CORONAL)
    painted = AUTOMATIC | build_sphere(HEALTHY, 5)
    assert_saved(editor, study, painted)
    editor.paint(LESION, 4.5, SAGITTAL, key="x")
    erased = painted & ~build_sphere(LESION, 4.5)
    assert_saved(editor, study, erased)
    press_keys(page, "Control+z")
    assert_saved(editor, study, painted)
    press_keys(page, "Control+z")
    assert_saved(editor, study, AUTOMATIC)
    assert page.is_disabled("#undo") and study.read_sidecar(SCAN)["Edited"] is None
    press_keys(page, "Control+Shift+z", "Control+y")
    assert_saved(editor, study, erased)

    # One pointer event across eight voxels leaves no gap.
    editor.paint((20, 40, 25), 2)
    page.mouse.down()
    page.mouse.move(*editor.locate((28, 40, 25)))
    page.mouse.up()
    expected = erased | np.any([build_sphere((x, 40, 25), 2) for x in range(20, 29)], axis=0)
    assert_saved(editor, study, expected)

    page.check("#keep-similar")
    editor.paint(DARK_SPOT, 7)
    assert_saved(editor, study, expected | build_sphere(DARK_SPOT, 5))
    saved, source = nb.load(study.get_path(SCAN)), nb.load(study.get_input(SCAN))
    assert np.array_equal(saved.affine, source.affine) and nb.aff2axcodes(saved.affine) == tuple("PSL")


def test_region_tool_adds_and_removes_connected_regions(study, editor):
    press_keys(editor.page, "f")
    editor.click(SMALL_LESION)
    expected = build_sphere(LESION, 9)
    assert_saved(editor, study, expected)
    editor.click(CANDIDATE, SAGITTAL)
    expected |= build_sphere(CANDIDATE, 5)
    assert_saved(editor, study, expected)
    # The other dark spot is within the radius, but not connected.
    editor.click(DARK_SPOT)
    expected |= build_sphere(DARK_SPOT, 5)
    assert_saved(editor, study, expected)
    editor.page.fill("#region-radius", "6")
    editor.click(HEALTHY)
    assert_saved(editor, study, expected | build_sphere(HEALTHY, 6))


def test_slider_resizes_one_finding_along_the_score_map(study, editor):
    press_keys(editor.page, "g")
    editor.click(LESION)
    levels = (255 * compute_score_map() / MAX_SCORE).astype(int)
    for level in (120, 180):
        region = levels >= level
        change = np.count_nonzero(region) - np.count_nonzero(build_sphere(LESION, 9))
        assert (change > 0) == (level == 120)
        editor.page.fill("#resize", str(change))
        assert_saved(editor, study, region | build_sphere(SMALL_LESION, 4))
    editor.page.click("#undo")
    assert_saved(editor, study, (levels >= 120) | build_sphere(SMALL_LESION, 4))


def test_edit_starts_from_amendments_and_survives_reload_kill_and_rerun(study, server, open_page):
    page = open_page(server.url, "Ann")
    page.click(f"[data-scan={SCAN}]")
    page.click(".card[data-label='2']")
    page.click(".card[data-label='3']")
    page.wait_for_selector("#save-status[data-status=saved]")
    editor = Editor(page)
    editor.paint(HEALTHY)
    expected = build_sphere(LESION, 9) | build_sphere(CANDIDATE, 5) | build_sphere(HEALTHY, 3)
    assert_saved(editor, study, expected)

    volume_ml = expected.sum() * SPACING_MM.prod() / 1000
    row = wait_until(lambda: (row := study.read_table("summary_final")[SCAN])["origin"] == "edited" and row)
    assert float(row["volume_ml"]) == pytest.approx(volume_ml, abs=0.001)
    np.testing.assert_array_equal(study.read_mask(SCAN, "final"), expected)
    assert study.read_sidecar(SCAN)["EditedBy"] == "Ann"

    page.reload()
    expect(page.locator(f"[data-scan={SCAN}] td:last-child")).to_have_text("edited")
    editor.open_scan()
    assert page.inner_text("#editor-volume") == f"{volume_ml:.1f} ml"
    press_keys(page, "a")
    wait_until(lambda: study.read_table()[SCAN]["review"] == "accepted")
    server.stop(signal.SIGKILL)
    study.run("participant")
    np.testing.assert_array_equal(study.read_mask(SCAN), expected)
    np.testing.assert_array_equal(study.read_mask(SCAN, "automatic"), AUTOMATIC)
    assert study.read_table()[SCAN]["review"] == "accepted"


def test_failed_save_is_reported_and_retried(study, start_server, open_page, monkeypatch):
    marker, write_file = study.root / "disk-is-full", edits.write_file

    def write_unless_full(path, content):
        if marker.exists():
            raise OutputError("the disk is full")
        write_file(path, content)

    monkeypatch.setattr(edits, "write_file", write_unless_full)
    marker.touch()
    editor = Editor(open_page(start_server(study).url, "Ann"))
    editor.paint(HEALTHY)
    expect(editor.page.locator("#editor-notices")).to_contain_text("Not saved: the disk is full")
    np.testing.assert_array_equal(study.read_mask(SCAN), AUTOMATIC)
    press_keys(editor.page, "Escape", "a")
    marker.unlink()
    assert_saved(editor, study, AUTOMATIC | build_sphere(HEALTHY, 3))


def test_work_done_while_the_server_is_dead_is_saved_after_its_restart(
    study, server, start_server, open_page
):
    page = open_page(server.url, "Ann")
    editor = Editor(page)
    other_tab = page.context.new_page()
    other_tab.goto(f"{server.url}#sub-02")
    server.stop(signal.SIGKILL)
    press_keys(other_tab, "r")
    expect(other_tab.locator("#errors")).to_contain_text("Not saved")
    other_tab.close()
    editor.paint(HEALTHY)
    expect(page.locator("#editor-notices")).to_contain_text("Not saved: the review server does not respond")

    restarted = start_server(study, server.port)
    assert restarted.token != server.token
    page.goto(restarted.url)
    expect(page.locator("#errors")).to_contain_text(f"unsaved edits of {SCAN}")
    editor.open_scan()
    assert_saved(editor, study, AUTOMATIC | build_sphere(HEALTHY, 3))
    wait_until(lambda: study.read_table()["sub-02"].get("marks") == "Ann: rejected")


def test_conflicting_edits_are_shown_and_both_kept(study, server, editor, open_page):
    other = Editor(open_page(server.url, "Bo"))
    editor.paint(HEALTHY)
    first = AUTOMATIC | build_sphere(HEALTHY, 3)
    assert_saved(editor, study, first)
    expect(other.page.locator("#editor-notices")).to_contain_text("Ann changed this mask")
    press_keys(other.page, "a")
    other.paint(DARK_SPOT)
    other.wait_for_status("conflict")
    second = AUTOMATIC | build_sphere(DARK_SPOT, 3)
    np.testing.assert_array_equal(study.read_mask(SCAN), first)
    assert not (study.out / "summary_marks.tsv").exists()

    # A stroke made during the conflict is kept too.
    other.paint(OTHER_DARK_SPOT)
    second |= build_sphere(OTHER_DARK_SPOT, 3)
    other.page.click("text=Load theirs")
    other.wait_for_status("saved")
    assert any(np.array_equal(mask, second) for mask in study.read_superseded_masks(SCAN, "conflict"))

    other.paint(DARK_SPOT)
    second = first | build_sphere(DARK_SPOT, 3)
    assert_saved(other, study, second)
    editor.paint(CANDIDATE)
    editor.page.click("text=Use mine")
    assert_saved(editor, study, first | build_sphere(CANDIDATE, 3))
    assert any(np.array_equal(mask, second) for mask in study.read_superseded_masks(SCAN, "replaced"))
