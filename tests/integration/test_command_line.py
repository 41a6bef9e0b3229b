import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nsaad_bids.cli.options import build_settings
from nsaad_bids.cli.parser import SETTING_NAMES, build_parser
from nsaad_bids.version import __version__
from nsaad_bids.workflows.settings import REMEMBERED_SETTINGS
from tests.fixtures.application import OTHER_MODEL, SPACE
from tests.fixtures.stub_detector import generate_stub_scan

INVALID_OPTIONS = [
    ("participant --nprocs 0", 2, "0 is not an integer of at least 1"),
    ("participant --mem lots", 2, "not an amount of memory"),
    ("participant --truth x", 2, "--truth is for the summary level"),
    ("summary --method saad", 2, "--method is for the group and participant level"),
    ("summary --port 80", 2, "--port is for the review level"),
    ("review --port 70000", 2, "not a port number"),
    ("summary --reset-settings everything", 2, "invalid choice"),
    ("group --model-dir built-in", 2, "group would overwrite it"),
    ("group --controls healthy", 2, "COLUMN=VALUE"),
    ("group --percentile 90", 2, "--percentile is for the method autoencoder"),
    ("group --method nsaad --false-alarm-rate 0.1", 2, "is for the method calibrated"),
    ("group --false-alarm-rate 5", 2, "between 0 and 1"),
    ("group --template icbm.nii.gz", 2, "tpl- entity"),
    ("participant --method nsaad", 2, "model was trained with calibrated"),
    ("participant --registration affine", 2, "trained with deformable"),
    ("participant --engine ants", 2, "trained with fast"),
    ("participant --template tpl-Other_T1w.nii.gz", 2, f"trained with {SPACE}"),
    ("participant --percentile 85", 2, "--percentile is for the method autoencoder"),
    ("participant --false-alarm-rate 0.001", 2, "at least 999 control subjects"),
    ("participant --use-plugin absent.yml", 2, "absent.yml"),
    ("participant --report-columns age", 2, "has no column age"),
    ("participant --model-dir absent", 16, "there is no model in"),
    ("participant --edited absent", 16, "absent is not a directory"),
    ("group --controls all", 16, "at least 19 control subjects"),
    ("group", 18, "participants.tsv is missing"),
    ("participant --participant-label 04", 18, "matches the selection"),
    ("participant --session-label a", 18, "matches the selection"),
]


def test_parser_accepts_the_spellings_of_wrappers(dataset, tmp_path):
    labels = "--participant_label sub-01 2,3 --participant-label sub-4/ --session_label ses-a"
    options = f"participant {labels} --n_cpus 3 --mem_mb 2G --skip_bids_validator --notrack".split()
    settings = build_settings(build_parser().parse_args([str(dataset({})), str(tmp_path / "out"), *options]))
    assert (settings.participant_labels, settings.session_labels) == (("01", "2", "3", "4"), ("a",))
    assert (settings.nprocs, settings.execution.memory_mb, settings.skip_validation) == (3, 2048, True)


def test_every_remembered_setting_can_be_reset():
    assert set(SETTING_NAMES) == {setting.name for setting in REMEMBERED_SETTINGS}


def test_version_imports_no_heavy_library():
    script = Path(__file__).parents[2] / "run.py"
    run = subprocess.run(
        [sys.executable, "-X", "importtime", script, "--version"], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (0, f"nsaad-bids {__version__}\n")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "bids", "nipype", "numba"}


@pytest.mark.parametrize(("options", "library"), [("participant --dry-run", "numpy"), ("summary", "nibabel")])
def test_planning_and_a_current_summary_import_no_heavy_library(study, options, library):
    script = "import sys; from nsaad_bids.cli.main import main; assert main() == 0; print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", script, study.bids, study.out, *options.split()], text=True
    )
    assert "nsaad_bids.derivatives.status" in modules.split()
    assert not {library, "nipype"}.intersection(modules.split())


def test_user_without_home_or_name_can_run(dataset, tmp_path):
    script = "import pwd; pwd.getpwuid = {}.__getitem__; from nsaad_bids.cli.main import main; exit(main())"
    root = dataset({"01": b"", "filter.json": '{"t1w": {"run": null}}'})
    arguments = [
        root,
        tmp_path / "out",
        "participant",
        "--dry-run",
        "--bids-filter-file",
        root / "filter.json",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "HOME"}
    run = subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr


def test_invalid_options_get_their_status_and_one_message(study):
    before = study.read_files()
    for options, status, message in INVALID_OPTIONS:
        output = study.run(*options.split(), status=status)
        assert output.count("error:") == 1, options
        assert message in output, options
    assert study.read_files() == before


def test_options_that_agree_with_the_model_are_accepted(study):
    options = ("--method", "calibrated", "--registration", "deformable", "--engine", "fast")
    assert "0 to do" in study.run("participant", *options, "--false-alarm-rate", "0.05")


@pytest.mark.parametrize("subdirectory", [".", "sub-01", "sub-01/.."])
def test_input_is_never_written_to(nsaad, stub_study, subdirectory):
    bids = stub_study.bids
    before = sorted(bids.rglob("*"))
    assert nsaad(bids, bids / subdirectory, "participant").status == 2
    assert nsaad(bids, stub_study.out, "participant", "-w", bids / subdirectory).status == 2
    assert sorted(bids.rglob("*")) == before


def test_another_dataset_is_refused_as_the_output(nsaad, study):
    run = nsaad(study.out, study.bids, "participant")
    assert run.status == 2
    assert "holds another dataset" in run.output
    assert json.loads((study.bids / "dataset_description.json").read_text())["Name"] == "Test"


def test_directory_without_a_description_is_refused(stub_study):
    (stub_study.bids / "dataset_description.json").unlink()
    assert "it has no dataset_description.json" in stub_study.run("participant", status=16)
    assert not stub_study.out.exists()


@pytest.mark.parametrize("argument", ["export", "export/series/IM0001"])
def test_dicom_input_points_to_dcm2niix(nsaad, tmp_path, argument):
    (tmp_path / "export/series").mkdir(parents=True)
    (tmp_path / "export/series/IM0001").write_bytes(bytes(128) + b"DICM" + bytes(64))
    run = nsaad(tmp_path / argument, tmp_path / "out", "participant")
    assert (run.status, "dcm2niix" in run.output) == (16, True)


def test_nifti_files_are_processed_one_at_a_time(stub_study):
    study = stub_study
    for seed, name in enumerate(("patient 1.nii.gz", "sub-02_ses-a_T1w.nii.gz"), start=1):
        study.bids = study.root / f"scanner{seed}" / name
        study.bids.parent.mkdir()
        study.bids.write_bytes(generate_stub_scan(seed))
        assert "1 to do" in study.run("participant")
    assert study.read_column("status") == {"sub-02_ses-a": "ok", "sub-patient1": "ok"}
    assert study.read_mask("sub-patient1").sum() == 8
    assert (study.out / "sub-patient1.html").exists()


def test_directory_of_nifti_files_is_processed_with_its_masks(stub_study):
    study = stub_study
    study.bids = study.root / "scans"
    study.bids.mkdir()
    for seed, name in enumerate(("case_1_T1w.nii.gz", "case_2.nii.gz", "case_2_mask.nii.gz"), start=1):
        (study.bids / name).write_bytes(generate_stub_scan(seed))
    assert "Skipping case_2_mask.nii.gz: it is named as a mask" in study.run("participant")
    study.edit_mask("sub-case1", lambda mask: mask, study.truth / "case_1_lesion_mask.nii.gz")
    study.run("summary", "--truth", study.truth)
    assert study.read_column("dice") == {"sub-case1": "1", "sub-case2": "n/a"}


def test_unwritable_output_has_status_73(nsaad, stub_study, tmp_path):
    (tmp_path / "file").touch()
    run = nsaad(stub_study.bids, tmp_path / "file" / "out", "participant")
    assert (run.status, "cannot write" in run.output) == (73, True)


@pytest.mark.parametrize(("directory", "status"), [("notes/report.html/model", 73), ("notes", 2)])
def test_unusable_model_directory_is_refused_before_the_work(stub_study, directory, status):
    report = stub_study.root / "notes" / "report.html"
    report.parent.mkdir()
    report.write_text("The user's own")
    options = ("--controls", "all", "--method", "saad", "--model-dir", stub_study.root / directory)
    assert "[1/3]" not in stub_study.run("group", *options, status=status)
    assert report.read_text() == "The user's own"


def test_dry_run_lists_the_work_and_creates_nothing(stub_study):
    assert "sub-01/anat/sub-01_T1w.nii.gz: to do" in stub_study.run("participant", "--dry-run")
    assert not stub_study.out.exists()


def test_damaged_model_is_never_replaced_by_the_builtin_one(stub_study):
    shutil.copytree(OTHER_MODEL, stub_study.out / "model")
    (stub_study.out / "model" / "model.json").unlink()
    stub_study.run("participant", status=16)
