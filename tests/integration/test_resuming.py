import json
import shutil

import pytest

from nsaad_bids.model.manifest import BUILTIN_MODEL, read_manifest
from nsaad_bids.workflows import planning
from tests.fixtures.application import OTHER_MODEL, SPACE
from tests.fixtures.stub_detector import QUALITY_WARNING, generate_stub_scan

FIRST_SUBJECT = ("--participant-label", "01")


def test_finished_study_is_not_written_again(study):
    study.get_input("sub-01").touch()
    before = study.get_mtimes()
    output = study.run("participant")
    assert "3 scans: 1 clear, 2 with findings, 0 refused, 0 failed" in output
    assert output.endswith("summary.html\n")
    assert "up to date" in study.run("summary")
    assert study.get_mtimes() == before


@pytest.mark.parametrize("change", ["input", "model", "rate", "__version__", "PIPELINE_VERSION", "output"])
def test_change_triggers_processing(study, change, monkeypatch):
    options = {"model": ["--model-dir", OTHER_MODEL], "rate": ["--false-alarm-rate", "0.2"]}.get(change, [])
    if change == "input":
        study.write_input("sub-01", generate_stub_scan(9))
    elif change == "output":
        study.get_path("sub-01", "desc-parts_dseg.tsv").unlink()
    elif not options:
        monkeypatch.setattr(planning, change, getattr(planning, change) * 2)
    assert "1 to do" in study.run("participant", *FIRST_SUBJECT, *options)
    assert study.read_sidecar("sub-01")["Status"] == "ok"
    assert "0 to do" in study.run("participant", *FIRST_SUBJECT, *options)


def test_builtin_model_is_the_default_and_is_named(stub_study):
    assert "the built-in reference model is used" in stub_study.run("participant")
    sidecar = stub_study.read_sidecar("sub-01")
    assert (sidecar["BuiltInModel"], sidecar["ModelId"]) == (True, read_manifest(BUILTIN_MODEL).id)
    assert not (stub_study.out / "model").exists()


def test_mix_of_models_is_named(study):
    study.run("participant", *FIRST_SUBJECT, "--model-dir", OTHER_MODEL)
    assert "different models" in study.run("summary")
    assert "different models" in (study.out / "summary.html").read_text()
    assert "different models" not in study.run("participant")


def test_deleted_caches_are_rebuilt_and_cost_no_result(study):
    study.run("summary", "--review", study.write_ratings({"sub-01": ("accepted", "n/a", "2")}))
    before = study.read_files()
    for directory in study.out.glob("sub-*/figures"):
        shutil.rmtree(directory)
    for path in (*study.out.glob("*.html"), study.out / "summary_loads.tsv"):
        path.unlink()
    study.run("summary")
    assert all(
        (study.out / name).read_bytes() == before[name] for name in before if name.startswith("summary")
    )
    study.run("participant")
    after = study.read_files()
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in before if not name.endswith(".h5"))


def test_missing_scans_are_named_with_their_labels(study):
    study.get_path("sub-02", "desc-anomaly_mask.json").unlink()
    study.get_path("sub-03").unlink()
    assert "--participant-label 02 03\n" in study.run("summary", status=65)
    assert list(study.read_column("status").values()) == ["ok", "missing", "missing"]


def test_refusal_removes_stale_outputs_and_keeps_the_users_files(study):
    user_file = study.get_path("sub-01", "desc-manual_mask.nii.gz")
    shutil.copy(study.get_path("sub-01"), user_file)
    study.write_input("sub-01", b"")
    for pending_count in (1, 0):
        output = study.run("participant", status=65)
        assert f"{pending_count} to do" in output
        assert "sub-01: refused: the file is empty" in output
        assert "1 clear, 1 with findings, 1 refused, 0 failed" in output
    assert study.read_sidecar("sub-01")["Status"] == "refused"
    assert set(user_file.parent.iterdir()) == {user_file, study.get_path("sub-01", "desc-anomaly_mask.json")}
    assert "the file is empty" in (study.out / "sub-01.html").read_text()


@pytest.mark.parametrize("placeholder", ["dead link", "annex pointer"])
def test_outputs_survive_a_dropped_input(study, placeholder):
    study.run("summary", "--review", study.write_ratings({"sub-01": "accepted"}))
    before = {name: content for name, content in study.read_files().items() if name.startswith("sub-01")}
    study.get_input("sub-01").unlink()
    if placeholder == "dead link":
        study.get_input("sub-01").symlink_to("../../.git/annex/objects/absent")
    else:
        study.write_input("sub-01", b"/annex/objects/MD5E-s1--0.nii.gz\n")
    assert "kept, since its input is unavailable" in study.run("participant", "--false-alarm-rate", "0.3")
    assert before.items() <= study.read_files().items()
    assert study.read_column("review", "summary_final")["sub-01"] == "accepted"


def test_removed_subject_is_named_with_how_to_remove_its_outputs(study):
    shutil.rmtree(study.bids / "sub-02")
    assert "delete sub-02/ and sub-02.html" in study.run("participant")
    assert study.read_column("status")["sub-02"] == "orphaned"
    assert list(study.read_table("summary_final")) == ["sub-01", "sub-03"]
    assert study.get_path("sub-02").exists()
    shutil.rmtree(study.out / "sub-02")
    (study.out / "sub-02.html").unlink()
    assert "sub-02" not in study.run("summary")
    assert list(study.read_table()) == ["sub-01", "sub-03"]


def test_outputs_in_an_earlier_models_space_are_removed(study):
    for path in list(study.get_path("sub-01").parent.glob(f"*{SPACE}*")):
        path.rename(path.with_name(path.name.replace(SPACE, "Earlier")))
    study.run("participant")
    assert not list(study.out.rglob("*Earlier*"))


def test_colliding_inputs_are_refused_until_one_is_chosen(stub_study):
    study, filter_file = stub_study, stub_study.root / "filter.json"
    study.get_input("sub-01").with_name("sub-01_desc-denoised_T1w.nii.gz").write_bytes(generate_stub_scan(9))
    assert "2 refused" in study.run("participant", status=65)
    assert "would get the same output names" in study.read_sidecar("sub-01")["Reason"]
    filter_file.write_text(json.dumps({"t1w": {"desc": "denoised"}}))
    study.run("participant", "--bids-filter-file", filter_file)
    assert study.read_sidecar("sub-01")["Sources"] == ["bids:raw:sub-01/anat/sub-01_desc-denoised_T1w.nii.gz"]
    # A collision never costs existing results.
    assert "1 refused" in study.run("participant", "--reset-settings", "filter", status=65)
    assert study.read_column("status")["sub-01"] == "ok"


def test_subject_page_keeps_the_scans_of_other_runs(stub_study):
    for seed, session in enumerate("ba", start=4):
        stub_study.write_input(f"sub-04_ses-{session}", generate_stub_scan(seed))
        stub_study.run("participant", "--participant-label", "04", "--session-label", session)
    page = (stub_study.out / "sub-04.html").read_text()
    assert 0 < page.index("sub-04_ses-a") < page.index("sub-04_ses-b")


def test_user_additions_to_the_description_are_kept(study):
    path = study.out / "dataset_description.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"Authors": ["A lab"]}))
    study.run("participant", *FIRST_SUBJECT)
    assert json.loads(path.read_text())["Authors"] == ["A lab"]


def test_quality_warning_is_in_the_terminal_and_every_table(stub_study):
    stub_study.write_input("sub-01", generate_stub_scan(1, has_artefact=True))
    for _ in range(2):
        assert f"Quality warning: {QUALITY_WARNING}" in stub_study.run("participant")
    assert "With a quality warning, in the column `doubts`: sub-01." in stub_study.run("summary")
    for path in stub_study.out.glob("summary*.tsv"):
        assert stub_study.read_column("doubts", path.stem) == {
            "sub-01": QUALITY_WARNING,
            "sub-02": "n/a",
            "sub-03": "n/a",
        }
