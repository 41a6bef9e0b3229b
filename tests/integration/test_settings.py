"""An output directory remembers its settings, and its tables always describe all of it."""

import json
import shutil

import nibabel as nb
import numpy as np
import pytest

from tests.fixtures.application import OTHER_MODEL, SPACE
from tests.fixtures.stub_detector import generate_stub_scan


def write_filter(study, content):
    (study.root / "filter.json").write_text(json.dumps(content))
    return study.root / "filter.json"


def test_rerun_keeps_the_recorded_model_and_rate(stub_study):
    study = stub_study
    study.run("participant", "--model-dir", OTHER_MODEL, "--false-alarm-rate", "0.3")
    study.run("summary", "--review", study.write_ratings({"sub-01": "accepted"}))
    before = study.read_files()
    output = study.run("participant")
    assert f"--model-dir {OTHER_MODEL}, --false-alarm-rate 0.3" in output
    assert "0 to do" in output
    assert study.read_files() == before
    assert "sub-01/anat/sub-01_desc-final_mask.nii.gz" in before


@pytest.mark.parametrize("options", [("--model-dir", "built-in"), ("--reset-settings", "model")])
def test_builtin_model_can_be_selected_again(stub_study, options):
    stub_study.run("participant", "--model-dir", OTHER_MODEL, "--false-alarm-rate", "0.3")
    stub_study.run("participant", *options)
    assert "0 to do" in stub_study.run("participant")
    sidecar = stub_study.read_sidecar("sub-01")
    assert (sidecar["BuiltInModel"], sidecar["FalseAlarmRate"]) == (True, 0.3)


def test_reset_restores_the_default_rate(stub_study):
    stub_study.run("participant", "--false-alarm-rate", "0.3")
    stub_study.run("summary", "--reset-settings", "rate")
    stub_study.run("participant")
    assert stub_study.read_sidecar("sub-01")["FalseAlarmRate"] == 0.05


def test_failed_run_and_dry_run_record_nothing(study):
    study.run("participant", "--model-dir", study.root / "absent", status=16)
    study.run("participant", "--false-alarm-rate", "0.001", status=2)
    study.run("summary", "--truth", study.root / "absent", status=16)
    study.run("participant", "--false-alarm-rate", "0.3", "--dry-run")
    assert "recorded settings" not in study.run("participant")


def test_lost_model_is_never_replaced_by_the_builtin_one(stub_study):
    study = stub_study
    shutil.copytree(OTHER_MODEL, study.out / "model")
    study.run("participant")
    shutil.rmtree(study.out / "model")
    before = study.read_files()
    assert "there is no model in" in study.run("participant", status=16)
    shutil.rmtree(study.out / "logs")
    assert "Pass it with --model-dir" in study.run("participant", status=16)
    assert study.read_files() == before


def test_settings_come_from_the_sidecars_if_the_logs_are_deleted(stub_study):
    stub_study.run("participant", "--false-alarm-rate", "0.3")
    shutil.rmtree(stub_study.out / "logs")
    output = stub_study.run("participant")
    assert "--false-alarm-rate 0.3" in output
    assert "0 to do" in output


def test_recorded_paths_follow_a_moved_study(study, tmp_path_factory):
    study.edit_mask("sub-01", np.copy, study.truth / "sub-01_desc-lesion_mask.nii.gz")
    study.run("summary", "--truth", study.truth)
    moved = type(study)(tmp_path_factory.mktemp("moved"), study.run_command)
    for name in ("bids", "out", "truth"):
        (study.root / name).rename(moved.root / name)
    assert f"--truth {moved.truth}" in moved.run("summary")
    assert moved.read_column("dice")["sub-01"] == "1"


def test_truth_and_atlas_outputs_follow_later_runs_until_reset(study):
    study.edit_mask("sub-01", np.copy, study.truth / "sub-01_desc-lesion_mask.nii.gz")
    template = nb.load(study.get_path("sub-01", f"space-{SPACE}_desc-anomaly_mask.nii.gz"))
    atlas = study.root / "atlas-all_dseg.nii.gz"
    nb.Nifti1Image(np.ones(template.shape, np.uint8), template.affine).to_filename(atlas)
    study.run("summary", "--truth", study.truth, "--atlas", atlas)
    load = float(study.read_column("region_1", "summary_atlas-all_loads")["sub-01"])

    study.run("participant", "--false-alarm-rate", "0.3")
    assert float(study.read_column("dice")["sub-01"]) == pytest.approx(2 * 8 / (8 + 10))
    new_load = float(study.read_column("region_1", "summary_atlas-all_loads")["sub-01"])
    assert new_load == pytest.approx(load * 10 / 8, rel=1e-4)

    study.run("summary", "--reset-settings", "truth", "atlases")
    assert "dice" not in study.read_table()["sub-01"]
    assert not list(study.out.glob("summary_atlas*"))


def test_filter_is_remembered_by_every_level(stub_study):
    study = stub_study
    for run in (1, 2):
        study.write_input(f"sub-04_run-{run}", generate_stub_scan(3 + run))
    study.get_input("sub-01").with_name("sub-01_desc-denoised_T1w.nii.gz").write_bytes(generate_stub_scan(7))
    filter_file = write_filter(study, {"t1w": {"run": [None, 2], "desc": None}})
    study.run("participant", "--bids-filter-file", filter_file)
    study.run("summary", "--bids-filter-file", filter_file)
    filter_file.unlink()
    assert "0 to do" in study.run("participant")
    study.run("summary")
    assert (study.out / "summary.tsv").read_text().count("\n") == 5
    assert study.read_column("status") == dict.fromkeys(["sub-01", "sub-02", "sub-03", "sub-04_run-2"], "ok")


def test_tables_stay_whole_whatever_a_run_selects(study):
    for seed, session in enumerate("ab", start=4):
        study.write_input(f"sub-04_ses-{session}", generate_stub_scan(seed))
    study.run("participant", "--session-label", "a")
    statuses = dict.fromkeys(["sub-01", "sub-02", "sub-03", "sub-04_ses-a"], "ok") | {
        "sub-04_ses-b": "missing"
    }
    assert study.read_column("status") == statuses
    study.run("summary", "--participant-label", "01")
    assert study.read_column("status") == statuses
    assert "--participant-label 04\n" in study.run("summary", status=65)
    study.run("summary", "--participant-label", "77", status=18)


def test_subject_without_t1w_has_a_row(study):
    (study.bids / "sub-04/anat").mkdir(parents=True)
    study.run("summary")
    row = study.read_table()["sub-04"]
    assert (row["status"], row["reason"]) == ("no_t1w", "the subject has no selected T1w scan")


def test_pages_get_only_the_report_columns(study):
    (study.bids / "participants.tsv").write_text("participant_id\tname\tSite\nsub-01\tJane\tOslo\n")

    def read_page_columns():
        return json.loads((study.out / "summary.html").read_text())[1]

    study.run("summary")
    assert read_page_columns() == {}
    assert "has no column age. It has: name, Site" in study.run(
        "summary", "--report-columns", "age", status=2
    )
    study.run("summary", "--report-columns", "site")
    study.run("participant")
    assert read_page_columns() == {"01": {"Site": "Oslo"}}
    study.run("summary", "--reset-settings", "report-columns")
    assert read_page_columns() == {}


def test_log_files_hold_no_participant_value(stub_study):
    (stub_study.bids / "participants.tsv").write_text("participant_id\tname\tgroup\nsub-01\tJane\tpatient\n")
    assert "name (Jane)" in stub_study.run("group", status=18)
    (log,) = stub_study.out.glob("logs/*.log")
    assert "group=control" in log.read_text() and "Jane" not in log.read_text()


def test_study_layout_gets_a_link_that_resolves(stub_study):
    study = stub_study
    study.bids, study.out = study.bids.rename(study.root / "rawbids"), study.root / "derivatives" / "nsaad"
    study.run("participant")
    link = json.loads((study.out / "dataset_description.json").read_text())["DatasetLinks"]["raw"]
    source = study.read_sidecar("sub-01")["Sources"][0].removeprefix("bids:raw:")
    assert (study.out / link / source).samefile(study.get_input("sub-01"))
