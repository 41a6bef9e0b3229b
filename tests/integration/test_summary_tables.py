import json

import nibabel as nb
import numpy as np
import pytest

from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from tests.fixtures.application import SPACE


def test_each_scan_has_a_row_that_agrees_with_its_mask(examined):
    rows = examined.read_table()
    assert {scan: (row["status"], row["side"]) for scan, row in rows.items()} == {
        "sub-01": ("ok", "left"),
        "sub-02_ses-1": ("ok", "right"),
        "sub-02_ses-2": ("ok", "right"),
        "sub-03": ("ok", "n/a"),
        "sub-04": ("refused", "n/a"),
    }
    assert (rows["sub-02_ses-2"]["participant_id"], rows["sub-02_ses-2"]["ses"]) == ("sub-02", "2")
    assert float(rows["sub-01"]["volume_ml"]) == pytest.approx(examined.read_mask("sub-01").sum() * 0.008)
    assert (rows["sub-03"]["n_findings"], rows["sub-04"]["n_findings"]) == ("0", "n/a")
    assert list(rows["sub-01"]) == list(json.loads((examined.out / "summary.json").read_text()))


def test_overlap_map_counts_each_subject_once(examined):
    left, first, second = (examined.read_mask(scan, space=SPACE) for scan in list(examined.read_table())[:3])
    assert (first & second).any() and (first ^ second).any()
    np.testing.assert_allclose(examined.read_overlap() * 3, left.astype(int) + (first | second), atol=1e-6)


def test_lesion_loads_add_up_to_the_mask_on_the_correct_side(examined):
    rows = examined.read_table("summary_loads")
    columns = json.loads((examined.out / "summary_loads.json").read_text())
    regions = {name: column for name, column in columns.items() if "RegionVolumeMl" in column}
    assert [column["LongName"] for column in regions.values()] == list(load_builtin_atlas().region_names)
    assert list(rows) == ["sub-01", "sub-02_ses-1", "sub-02_ses-2", "sub-03"]
    lesion_ml = {name: float(rows["sub-01"][name]) * regions[name]["RegionVolumeMl"] for name in regions}
    mask_ml = examined.read_mask("sub-01", space=SPACE).sum() / 1000
    assert sum(lesion_ml.values()) == pytest.approx(mask_ml, rel=0.01)
    assert not any(volume for name, volume in lesion_ml.items() if name.startswith("right"))
    assert {rows["sub-03"][name] for name in regions} == {"0"}


def test_one_voxel_edit_barely_moves_the_template_mask(cohort, summarise):
    def remove_voxel(mask):
        mask[tuple(np.argwhere(mask)[0])] = 0
        return mask

    before = cohort.read_mask("sub-02_ses-1", space=SPACE)
    edited = cohort.edit_mask("sub-02_ses-1", remove_voxel)
    summarise()
    after, row = (
        cohort.read_mask("sub-02_ses-1", space=SPACE),
        cohort.read_table("summary_final")["sub-02_ses-1"],
    )
    assert 0.99 < 2 * (before & after).sum() / (before.sum() + after.sum()) < 1
    assert (float(row["volume_ml"]), row["removed_ml"]) == (pytest.approx(edited.sum() * 0.008), "0.008")
    assert cohort.read_column("side")["sub-02_ses-1"] == "right"


def test_truth_is_scored_in_world_space(cohort, summarise):
    truth = nb.load(cohort.truth / "sub-02_ses-1_desc-lesion_mask.nii.gz")
    nb.save(truth, cohort.truth / "sub-04_desc-lesion_mask.nii.gz")
    summarise("--truth", cohort.truth)
    row, expected = cohort.read_table()["sub-02_ses-1"], truth.get_fdata() > 0
    actual = nb.as_closest_canonical(nb.load(cohort.get_path("sub-02_ses-1"))).get_fdata() > 0
    dice = 2 * (expected & actual).sum() / (expected.sum() + actual.sum())
    assert 0 < dice < 1
    assert [float(row[column]) for column in ("dice", "truth_ml", "volume_error_ml")] == pytest.approx(
        [dice, expected.sum() * 0.008, (actual.sum() - expected.sum()) * 0.008], abs=1e-4
    )
    assert list(cohort.read_column("detected").values()) == ["n/a", "true", "true", "n/a", "false"]
    assert cohort.read_column("dice")["sub-04"] == "0"


def test_unreadable_truth_is_named(study):
    study.truth.mkdir()
    (study.truth / "sub-03_mask.nii.gz").write_bytes(b"")
    assert "sub-03_mask.nii.gz: the file is empty" in study.run("summary", "--truth", study.truth, status=16)


def test_damaged_mask_costs_only_its_own_scan(study):
    study.get_path("sub-01").write_bytes(b"half a file")
    study.run("summary", status=65)
    assert "the edited mask cannot be used" in study.read_column("reason")["sub-01"]
    assert list(study.read_table("summary_final")) == ["sub-02", "sub-03"]


def test_dry_run_writes_nothing(study):
    study.edit_mask("sub-01", np.zeros_like)
    before = study.get_mtimes()
    study.run("summary", "--dry-run", "--review", study.write_ratings({"sub-02": "rejected"}))
    assert "1 to do" in study.run("participant", "--dry-run")
    assert study.get_mtimes() == before
