import gzip
import shutil

import nibabel as nb
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt

from nsaad_bids.imaging.nifti import read_image, serialize_nifti, to_nifti
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import build_translation
from nsaad_bids.workflows import processing
from tests.fixtures.application import OTHER_MODEL, SPACE
from tests.fixtures.stub_detector import detect_stub_lesions, generate_stub_scan

TEMPLATE_MASK = f"space-{SPACE}_desc-anomaly_mask.nii.gz"


def draw_right_cube(mask):
    """Return a mask of 27 ml in the right hemisphere, which the stub detector never gives."""
    mask[:] = 0
    mask[10:13, 8:11, 4:7] = 1
    return mask


def swap_inputs(study):
    first, second = study.get_input("sub-01"), study.get_input("sub-02")
    temporary = first.rename(study.root / "temporary")
    second.rename(first)
    temporary.rename(second)


@pytest.fixture
def offered(study):
    return study.root / "edits" / "sub-01_desc-lesion_mask.nii.gz"


def test_edit_in_place_survives_another_model(study):
    study.edit_mask("sub-01", draw_right_cube)
    content = study.get_path("sub-01").read_bytes()
    for pending_count in (3, 0):
        assert f"{pending_count} to do" in study.run("participant", "--model-dir", OTHER_MODEL)
    assert study.get_path("sub-01").read_bytes() == content
    sidecar = study.read_sidecar("sub-01")
    assert (sidecar["Edited"], sidecar["VolumeMl"], sidecar["AutomaticVolumeMl"]) == ("in place", 27, 7)
    assert "\tright\t27\t" in study.get_path("sub-01", "desc-anomaly_dseg.tsv").read_text()


def test_summary_rebuilds_all_that_derives_from_an_edit(study):
    edited = study.edit_mask("sub-01", draw_right_cube)
    assert "Corrected in place" in study.run("summary")
    row = study.read_table()["sub-01"]
    assert (row["edited"], row["side"], row["volume_ml"], row["p_value"]) == ("true", "right", "27", "n/a")
    assert np.array_equal(study.read_mask("sub-01", space=SPACE), np.pad(edited, 1))
    assert np.array_equal(nb.load(study.get_path("sub-01", "desc-anomaly_dseg.nii.gz")).dataobj, edited)
    assert "\tright\t27\t" in study.get_path("sub-01", "desc-anomaly_dseg.tsv").read_text()
    assert not list(study.out.glob("sub-01/anat/*candidates*"))
    assert "1 to do" in study.run("participant")


def test_automatic_mask_is_kept_and_is_the_one_scored(study):
    automatic = study.edit_mask("sub-01", np.copy, study.truth / "sub-01_desc-lesion_mask.nii.gz")
    study.edit_mask("sub-01", draw_right_cube)
    study.run("participant")
    study.run("summary", "--truth", study.truth)
    assert np.array_equal(study.read_mask("sub-01", "automatic"), automatic)
    assert (study.read_column("dice")["sub-01"], study.read_column("volume_ml")["sub-01"]) == ("1", "27")

    shutil.copy(study.get_path("sub-01", "desc-automatic_mask.nii.gz"), study.get_path("sub-01"))
    study.run("participant")
    assert (study.read_sidecar("sub-01")["Edited"], study.read_sidecar("sub-01")["PValue"]) == (None, 0.001)


def test_resaved_mask_is_not_an_edit(study):
    study.run("summary", "--review", study.write_ratings({"sub-01": "accepted"}))
    image = nb.load(study.get_path("sub-01")).as_reoriented(axcodes2ornt("LPS"))
    nb.Nifti1Image(image.get_fdata(), image.affine).to_filename(study.get_path("sub-01"))
    assert "0 to do" in study.run("participant")
    row = study.read_table()["sub-01"]
    assert (row["edited"], row["review"]) == ("false", "accepted")


def test_edit_survives_a_deleted_sidecar_and_a_refusal(study):
    study.edit_mask("sub-01", draw_right_cube)
    content = study.get_path("sub-01").read_bytes()
    study.get_path("sub-01", "desc-anomaly_mask.json").unlink()
    study.write_input("sub-01", b"")
    for rate in ("0.1", "0.2"):
        study.run("participant", "--false-alarm-rate", rate, status=65)
        assert study.get_path("sub-01").read_bytes() == content


def test_automatic_mask_without_its_sidecar_is_not_an_edit(study):
    study.get_path("sub-01", "desc-anomaly_mask.json").unlink()
    study.run("participant")
    assert study.read_sidecar("sub-01")["Edited"] is None


def test_mask_saved_during_processing_is_kept(study, monkeypatch):
    def edit_and_detect(*arguments, **options):
        study.edit_mask("sub-01", draw_right_cube)
        return detect_stub_lesions(*arguments, **options)

    monkeypatch.setattr(processing, "detect_lesions", edit_and_detect)
    output = study.run("participant", "--participant-label", "01", "--false-alarm-rate", "0.2", status=65)
    assert "edited during the run" in output
    assert study.read_mask("sub-01").sum() == 27


@pytest.mark.parametrize(
    ("source", "cause"), [("T1w", "grey levels"), ("template", "not on the scan's grid")]
)
def test_wrong_image_saved_over_the_mask_is_refused(study, source, cause):
    original = study.get_path("sub-01").read_bytes()
    path = study.get_input("sub-01") if source == "T1w" else study.get_path("sub-01", TEMPLATE_MASK)
    shutil.copy(path, study.get_path("sub-01"))
    for level in ("summary", "participant"):
        study.run(level, status=65)
        assert study.read_column("status") == {"sub-01": "refused", "sub-02": "ok", "sub-03": "ok"}
        assert cause in study.read_column("reason")["sub-01"]
    study.get_path("sub-01").write_bytes(original)
    assert "0 to do" in study.run("participant")


@pytest.mark.parametrize("options", [["summary"], ["participant", "--false-alarm-rate", "0.2"]])
def test_edit_of_the_template_mask_is_kept_and_named(study, options):
    path, expected = study.get_path("sub-01", TEMPLATE_MASK), study.read_mask("sub-01", space=SPACE)
    edited = np.roll(expected, 2)
    nb.Nifti1Image(edited.astype(np.uint8), nb.load(path).affine).to_filename(path)
    assert "it is an edit of the template-space mask" in study.run(*options)
    assert np.array_equal(study.read_superseded_masks("sub-01", "template"), [edited])
    assert np.array_equal(study.read_mask("sub-01", space=SPACE), expected)


def test_edit_never_moves_to_a_swapped_input_and_returns_with_its_own(study):
    other_mask = study.read_mask("sub-02")
    edited = study.edit_mask("sub-01", draw_right_cube)
    study.run("participant")
    swap_inputs(study)
    assert "The input has changed since it was processed: sub-01, sub-02" in study.run("summary", status=65)
    assert list(study.read_table("summary_final")) == ["sub-03"]
    assert "drawn on an input that has since changed" in study.run("participant")
    assert np.array_equal(study.read_mask("sub-01"), other_mask)
    assert np.array_equal(study.read_superseded_masks("sub-01", "edited"), [edited])
    swap_inputs(study)
    study.run("participant")
    assert np.array_equal(study.read_mask("sub-01"), edited)


def test_edited_directory_is_not_applied_to_a_swapped_input(study, offered):
    other_mask = study.read_mask("sub-02")
    study.edit_mask("sub-01", draw_right_cube, offered)
    study.run("participant", "--edited", offered.parent)
    swap_inputs(study)
    study.run("participant", "--edited", offered.parent)
    assert f"Not using {offered}: it was drawn on" in study.run("participant", "--edited", offered.parent)
    assert np.array_equal(study.read_mask("sub-01"), other_mask)


def test_recompressed_input_keeps_its_edit(study):
    edited = study.edit_mask("sub-01", draw_right_cube)
    study.run("participant")
    path = study.get_input("sub-01")
    path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    path.unlink()
    study.run("summary")
    study.run("participant")
    assert np.array_equal(study.read_mask("sub-01"), edited)
    assert study.read_sidecar("sub-01")["Sources"] == ["bids:raw:sub-01/anat/sub-01_T1w.nii"]


def test_edited_directory_replaces_the_detection_and_stays_in_force(study, offered):
    first = study.edit_mask("sub-01", draw_right_cube, offered)
    nb.load(offered).as_reoriented(axcodes2ornt("LPS")).to_filename(offered)
    content = offered.read_bytes()
    for pending_count in (1, 0):
        assert f"{pending_count} to do" in study.run("participant", "--edited", offered.parent)
    assert offered.read_bytes() == content
    assert np.array_equal(study.read_mask("sub-01"), first)

    second = study.edit_mask("sub-01", lambda mask: np.roll(mask, 1), offered)
    study.run("participant", "--edited", offered.parent)
    shutil.rmtree(offered.parent)
    study.run("participant", "--false-alarm-rate", "0.3")
    assert (study.read_sidecar("sub-01")["Edited"], study.read_sidecar("sub-01")["PValue"]) == (
        "folder",
        None,
    )
    assert np.array_equal(study.read_mask("sub-01"), second)
    assert np.array_equal(study.read_superseded_masks("sub-01", "replaced"), [first])

    study.get_path("sub-01").unlink()
    study.run("participant")
    assert study.read_sidecar("sub-01")["Edited"] is None


def test_edited_directory_never_overwrites_an_edit_in_place(study, offered):
    study.edit_mask("sub-01", draw_right_cube, offered)
    study.edit_mask("sub-01", np.zeros_like)
    assert "was corrected in place and is kept" in study.run("participant", "--edited", offered.parent)
    assert (study.read_sidecar("sub-01")["Edited"], study.read_sidecar("sub-01")["Findings"]) == (
        "in place",
        0,
    )


def test_mask_on_another_grid_is_resampled(study, offered):
    expected = study.edit_mask("sub-01", draw_right_cube, offered)
    mask = read_image(offered).volume
    finer = resample(mask, mask.grid.with_spacing(np.array([10 / 3, 10, 10 / 3])), nearest=True)
    to_nifti(finer).to_filename(offered)
    study.run("participant", "--edited", offered.parent)
    assert np.array_equal(study.read_mask("sub-01"), expected)


def test_manual_mask_overrides_a_refusal(study, offered):
    study.edit_mask("sub-01", draw_right_cube, offered)
    scan = read_image(study.get_input("sub-01")).volume
    study.write_input("sub-01", serialize_nifti(to_nifti(scan.with_data(np.ones_like(scan.data)))))
    study.run("participant", status=65)
    study.run("participant", "--edited", offered.parent)
    row = study.read_table("summary_final")["sub-01"]
    assert (row["volume_ml"], row["automatic_volume_ml"]) == ("27", "n/a")


def test_wrong_edited_mask_is_refused(study, offered):
    offered.parent.mkdir()
    mask = read_image(study.get_path("sub-01")).volume
    for content, cause in [
        (study.get_path("sub-01", TEMPLATE_MASK).read_bytes(), "but in template space"),
        (study.get_input("sub-01").read_bytes(), "grey levels"),
        (b"{}", "the edited mask cannot be used"),
        (
            serialize_nifti(to_nifti(type(mask)(mask.data, build_translation((300, 0, 0)) @ mask.affine))),
            "0% of it lies inside",
        ),
    ]:
        offered.write_bytes(content)
        study.run("participant", "--edited", offered.parent, status=65)
        assert cause in study.read_sidecar("sub-01")["Reason"]
    study.run("participant")


def test_mask_without_a_session_is_ambiguous_whatever_is_selected(study, offered):
    for seed, session in enumerate("ab", start=4):
        study.write_input(f"sub-04_ses-{session}", generate_stub_scan(seed))
    study.edit_mask("sub-01", draw_right_cube, offered.with_name("sub-04_mask.nii.gz"))
    output = study.run("participant", "--session-label", "a", "--edited", offered.parent, status=16)
    assert "could belong to sub-04_ses-a or sub-04_ses-b" in output
