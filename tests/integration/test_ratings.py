from concurrent.futures import ThreadPoolExecutor

import nibabel as nb
import numpy as np
import pytest

from nsaad_bids.cli.options import build_settings
from nsaad_bids.cli.parser import build_parser
from nsaad_bids.derivatives.ratings import Rating
from nsaad_bids.errors import DatasetError
from nsaad_bids.workflows.edits import EditConflict, load_entry, record_rating, save_edited_mask
from tests.fixtures.application import OTHER_MODEL, SPACE
from tests.fixtures.stub_detector import generate_stub_scan

LATER = "2026-01-02T10:00:00.000Z"


def apply_ratings(study, marks, *arguments):
    return study.run("summary", "--review", study.write_ratings(marks, *arguments))


def shift_mask(mask):
    return np.roll(mask, 1, axis=2)


def test_final_table_exists_without_a_review(study):
    row = study.read_table("summary_final")["sub-01"]
    assert (row["review"], row["origin"], row["automatic_dice"]) == ("unreviewed", "automatic", "1")
    assert study.out / row["native_mask"] == study.get_path("sub-01")
    assert (study.out / row["template_mask"]).exists()


def test_ratings_decide_the_final_masks_and_the_cohort(study):
    study.write_input("sub-04", generate_stub_scan(4))
    study.run("participant")
    apply_ratings(study, {"sub-01": "accepted", "sub-02": "rejected", "sub-04": "edit"})
    final = study.read_table("summary_final")
    assert {scan: row["review"] for scan, row in final.items()} == {
        "sub-01": "accepted",
        "sub-03": "unreviewed",
    }
    assert study.out / final["sub-01"]["native_mask"] == study.get_path("sub-01", "desc-final_mask.nii.gz")
    for space in (None, SPACE):
        assert np.array_equal(
            study.read_mask("sub-01", "final", space), study.read_mask("sub-01", space=space)
        )
    assert not list((study.out / "sub-02").rglob("*final*"))
    assert list(study.read_table("summary_loads")) == ["sub-01", "sub-03"]
    assert np.array_equal(study.read_overlap() * 2, study.read_mask("sub-01", space=SPACE))
    assert study.read_column("review")["sub-02"] == "rejected"
    assert "rejected" in (study.out / "sub-02.html").read_text()


def test_amendments_need_no_figures_and_are_measured(study):
    ratings = study.write_ratings({"sub-01": ("accepted", "1", "2"), "sub-02": ("accepted", "n/a", "2")})
    for path in study.out.glob("sub-*/figures/*"):
        path.unlink()
    study.run("summary", "--review", ratings)
    candidate = nb.load(study.get_path("sub-01", "desc-candidates_dseg.nii.gz")).get_fdata() == 2
    assert np.array_equal(study.read_mask("sub-01", "final"), candidate)
    assert study.read_mask("sub-01", "final", SPACE).sum() == 2
    rows = study.read_table("summary_final")
    columns = ("origin", "volume_ml", "automatic_volume_ml", "added_ml", "removed_ml", "automatic_dice")
    assert [rows["sub-01"][column] for column in columns] == ["amended", "2", "8", "2", "8", "0"]
    assert [rows["sub-02"][column] for column in columns] == ["amended", "10", "8", "2", "0", "0.888889"]


def test_files_merge_by_rater_and_time(study):
    apply_ratings(study, {"sub-01": "rejected", "sub-02": "accepted"}, "Ann", LATER)
    output = apply_ratings(study, {"sub-02": ("accepted", "1", ""), "sub-03": "accepted"}, "Bo")
    assert "disagree on sub-02, which is left out: Ann: accepted; Bo: accepted without 1" in output
    apply_ratings(study, {"sub-01": "accepted"}, "Ann")
    assert study.read_column("review") == {"sub-01": "rejected", "sub-02": "disputed", "sub-03": "accepted"}
    apply_ratings(study, {"sub-02": "accepted"}, "Bo", LATER)
    assert list(study.read_table("summary_final")) == ["sub-02", "sub-03"]


def test_deleting_the_rating_file_undoes_the_review(study):
    apply_ratings(study, {"sub-01": "rejected"})
    (study.out / "summary_marks.tsv").unlink()
    study.run("summary")
    assert not list(study.out.glob("sub-*/**/*final*"))
    assert "sub-01" in study.read_table("summary_loads")


@pytest.mark.parametrize("change", ["edit", "model"])
def test_rejected_scan_stays_out_until_it_is_rated_again(study, change):
    apply_ratings(study, {"sub-01": "rejected"})
    if change == "edit":
        study.edit_mask("sub-01", shift_mask)
    study.run("participant", *(["--model-dir", OTHER_MODEL] if change == "model" else []))
    assert study.read_column("review")["sub-01"] == "rejected"
    assert "sub-01" not in study.read_table("summary_final")
    apply_ratings(study, {"sub-01": "accepted"}, "Ann", LATER)
    assert "sub-01" in study.read_table("summary_final")


def test_corrected_scan_is_reported_as_edited(study):
    apply_ratings(study, {"sub-01": "edit"})
    edited = study.edit_mask("sub-01", shift_mask)
    study.run("summary")
    row = study.read_table("summary_final")["sub-01"]
    assert (row["review"], row["origin"], row["automatic_dice"]) == ("edited", "edited", "0.5")
    assert np.array_equal(study.read_mask("sub-01", "final"), edited)


def test_accepted_mask_is_kept_when_a_new_model_replaces_it(study):
    apply_ratings(study, {"sub-01": ("accepted", "n/a", "2"), "sub-03": "accepted"})
    accepted = study.read_mask("sub-01", "final")
    output = study.run("participant", "--model-dir", OTHER_MODEL)
    assert "it was accepted, and the scan's mask has since changed" in output
    (kept,) = study.read_superseded_masks("sub-01", "accepted")
    assert np.array_equal(kept, accepted)
    assert study.read_column("review") == {"sub-01": "lapsed", "sub-02": "unreviewed", "sub-03": "accepted"}
    assert not study.read_superseded_masks("sub-03")


def test_rating_never_moves_to_another_subject_with_the_same_mask(study):
    ratings = study.write_ratings({"sub-03": "accepted"})
    study.run("summary", "--review", ratings)
    mask = study.get_path("sub-03").read_bytes()
    study.write_input("sub-03", generate_stub_scan(9, has_lesion=False))
    study.run("participant")
    study.run("summary", "--review", ratings)
    assert study.get_path("sub-03").read_bytes() == mask
    assert study.read_column("review")["sub-03"] == "unreviewed"


def test_edited_final_mask_is_never_lost(study):
    apply_ratings(study, {"sub-01": "accepted"})
    final = study.get_path("sub-01", "desc-final_mask.nii.gz")
    study.edit_mask("sub-01", np.copy, final)
    study.run("summary")
    study.edit_mask("sub-01", shift_mask, final)
    content = final.read_bytes()
    assert "changed by hand" in study.run("summary", status=73)
    apply_ratings(study, {"sub-01": "rejected"}, "Ann", LATER)
    assert final.read_bytes() == content


def test_rating_file_saved_by_a_spreadsheet_is_read(study):
    path = study.write_ratings({"sub-01": (" Accepted ", "1.0", ""), "sub-03": "REJECTED"})
    path.write_text(path.read_text().replace("\tmark\t", "\tMark\t") + "\t\t\n", "utf-8-sig", newline="\r\n")
    study.run("summary", "--review", path)
    assert study.read_column("origin", "summary_final") == {"sub-01": "amended", "sub-02": "automatic"}


def test_invalid_rating_file_is_explained_and_changes_nothing(study):
    before, checksum = study.get_mtimes(), study.read_sidecar("sub-02")["MaskChecksum"]
    for mark, old, new, message in [
        ("fine", "", "", "not one of accepted, edit, rejected"),
        (("accepted", "first", ""), "", "", "not a list of numbers"),
        (("accepted", "", "1"), "", "", "candidate 1, which sub-02 does not have"),
        ("accepted", "\t", ",", "not tab-separated"),
        ("accepted", "mask_checksum", "x", "no mask_checksum"),
        ("accepted", checksum, "1.23E+63", "not a checksum"),
        ("accepted", "2026-01-01T10:00:00.000Z", "1/1/26 10:00", "marked_at is '1/1/26 10:00'"),
        ("accepted", "sub-02", "sub-77", "no scan of this dataset has a rating"),
    ]:
        path = study.write_ratings({"sub-02": mark})
        path.write_text(path.read_text().replace(old, new))
        assert message in study.run("summary", "--review", path, status=16)
    assert study.get_mtimes() == before


def test_input_with_a_space_has_distinct_final_masks(study):
    name = f"sub-04_space-{SPACE}"
    study.write_input(name, generate_stub_scan(4))
    study.run("participant")
    apply_ratings(study, {"sub-03": "accepted"})
    row = study.read_table("summary_final")[name]
    assert row["template_mask"].endswith(f"{name}_res-template_desc-final_mask.nii.gz")
    shapes = [nb.load(study.out / row[column]).shape for column in ("native_mask", "template_mask")]
    assert shapes == [nb.load(study.get_input(name)).shape, study.read_overlap().shape]
    (study.out / "summary_marks.tsv").unlink()
    study.run("summary")
    assert not list(study.out.glob("sub-*/**/*final*"))


@pytest.fixture
def settings(study):
    return build_settings(build_parser().parse_args([str(study.bids), str(study.out), "review"]))


def build_rating(settings, scan, rater, mark="accepted"):
    record = load_entry(settings, scan).record
    return Rating(scan, rater, mark, (), (), LATER, record.mask_checksum, record.outlines_checksum)


def test_concurrent_ratings_are_all_recorded(study, settings):
    ratings = [build_rating(settings, f"sub-0{number % 2 + 1}", f"Rater {number}") for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda rating: record_rating(settings, rating, update_tables=False), ratings))
    entry = record_rating(settings, build_rating(settings, "sub-03", "Ann", "rejected"))
    assert entry.rating.review == "rejected"
    assert [marks.count("accepted") for marks in study.read_column("marks").values()] == [3, 3, 0]
    with pytest.raises(KeyError):
        load_entry(settings, "sub-*")


def test_saved_edit_updates_the_tables_and_detects_conflicts(study, settings):
    stale_rating, image = build_rating(settings, "sub-01", "Bo"), nb.load(study.get_path("sub-01"))
    original = study.read_mask("sub-01")
    first, second, third = (original | np.roll(original, shift, axis=2) for shift in (1, 2, 3))

    def save_mask(data, checksum, rater):
        mask = nb.Nifti1Image(data.astype(np.uint8), image.affine)
        return save_edited_mask(settings, "sub-01", mask, expected_checksum=checksum, rater=rater).record

    record = save_mask(first, stale_rating.mask_checksum, "Ann")
    assert study.read_column("volume_ml", "summary_final")["sub-01"] == "12"
    assert study.read_mask("sub-01", space=SPACE).sum() == 12
    with pytest.raises(EditConflict):
        record_rating(settings, stale_rating)
    with pytest.raises(EditConflict, match="kept as superseded/"):
        save_mask(second, stale_rating.mask_checksum, "Bo")
    with pytest.raises(DatasetError, match="not on the scan's grid"):
        save_mask(second[1:], record.mask_checksum, "Bo")
    assert np.array_equal(study.read_mask("sub-01"), first)
    assert np.array_equal(study.read_superseded_masks("sub-01", "conflict"), [second])

    save_mask(third, record.mask_checksum, "Bo")
    study.run("participant")
    assert np.array_equal(study.read_mask("sub-01"), third)
    assert np.array_equal(study.read_superseded_masks("sub-01", "replaced"), [first])
    assert study.read_sidecar("sub-01")["EditedBy"] == "Bo"
