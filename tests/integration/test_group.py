import csv
import gzip
import os
import signal
from dataclasses import replace

import nibabel as nb
import numpy as np
import pytest

import nsaad_bids
from nsaad_bids.errors import DatasetError, ModelError
from nsaad_bids.imaging.nifti import to_nifti
from nsaad_bids.methods.calibrated import method as calibrated
from nsaad_bids.methods.training import TrainingSample, select_atlas
from nsaad_bids.model.config import ModelConfig
from nsaad_bids.model.conformal import compute_min_false_alarm_rate, validate_control_count
from nsaad_bids.model.manifest import Control
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.workflows import training
from tests.fixtures.application import Study
from tests.fixtures.stub_detector import generate_stub_scan, install_stub_detector

GROUP = ("group", "--false-alarm-rate", "0.25")


@pytest.fixture
def controls(dataset, examples, model, monkeypatch):
    """Four controls and a patient. Each image stands for one of the examples, so nothing is registered."""

    def fit_stub_model(chosen, atlas, config):
        scored = [replace(each.control, score=float(rank)) for rank, each in enumerate(chosen, start=1)]
        return replace(model, config=config, controls=tuple(scored))

    monkeypatch.setattr("nsaad_bids.methods.training.align_scan", lambda scan, *_: scan)
    monkeypatch.setattr(calibrated, "prepare_control", lambda scan, *_: examples[int(scan.data.max())].data)
    monkeypatch.setattr(calibrated, "fit", fit_stub_model)
    monkeypatch.setattr(training, "render_model_page", lambda _: "<p>report</p>")
    table = "participant_id\tgroup\n" + "".join(f"c{n}\tControl\n" for n in range(5)) + "p\tpatient\n"
    return dataset({f"c{n}": make_stub_image(n) for n in range(4)} | {"p": b"", "participants.tsv": table})


def make_stub_image(number):
    return gzip.compress(nb.Nifti1Image(np.full((2, 2, 2), number, np.uint8), np.eye(4)).to_bytes())


def test_group_and_python_train_the_same_model(nsaad, dataset, head, tmp_path):
    root = dataset({"a": head(0), "b": head(1), "c": head(2), "d": head(0), "e": b""})
    run = nsaad(root, tmp_path / "out", *GROUP, "--controls", "all")
    assert run.status == 0
    assert "sub-e was left out: the file is empty" in run.output
    assert "sub-d was left out: it is a second copy of sub-a" in run.output
    assert "the file is empty" in (tmp_path / "out/model/report.html").read_text()
    trained = nsaad_bids.train(sorted(root.glob("sub-[abce]/anat/*")), false_alarm_rate=0.25)
    assert [control.reason for control in trained.left_out] == ["the file is empty"]
    assert nsaad_bids.load_model(tmp_path / "out/model").id == trained.id


def test_group_logs_its_minimum_rate_and_is_not_run_twice(nsaad, controls, tmp_path):
    for first in (True, False):
        run = nsaad(controls, tmp_path / "out", *GROUP)
        assert run.status == 0
        assert ("[4/4]" in run.output) == first
        assert "lowest false-alarm rate that it can reach is 0.2." in run.output
        assert "set the threshold: sub-c3 (4.00)." in run.output
    assert not list(tmp_path.glob("out/logs/work/*/*"))
    run = nsaad(controls, tmp_path / "out", "group", "--false-alarm-rate", "0.4")
    assert "set the threshold: sub-c3 (4.00), sub-c2 (3.00)." in run.output


def test_too_few_subjects_are_refused_before_any_work(nsaad, controls, dataset, tmp_path):
    dataset({f"sub-c0/anat/sub-c0_run-{run}_T1w.nii.gz": make_stub_image(run) for run in range(4, 20)})
    run = nsaad(controls, tmp_path / "out", "group")
    assert run.status == 16
    assert "at least 19 control subjects, and there are 4" in run.output
    assert "--false-alarm-rate 0.2." in run.output
    assert "[1/" not in run.output


@pytest.mark.parametrize("subject_count", [3, 9, 19, 20, 48, 99, 111, 20_000])
def test_suggested_rate_is_accepted(subject_count):
    validate_control_count(subject_count, compute_min_false_alarm_rate(subject_count))
    with pytest.raises(ModelError, match="needs at least"):
        validate_control_count(subject_count, 0.999 / (subject_count + 1))


def test_excluded_controls_do_not_count():
    examples = [
        TrainingSample(Control(f"sub-{n}", f"{n}", "the same voxels"), np.zeros(1)) for n in range(20)
    ]
    with pytest.raises(ModelError, match="there are 1"):
        training.fit_model(examples, load_builtin_atlas(), ModelConfig(), ())


def test_label_only_narrows_the_controls(nsaad, controls, tmp_path):
    run = nsaad(controls, tmp_path / "out", *GROUP, "--dry-run", "--participant-label", "c0", "c1", "c2", "p")
    assert "3 scans of 3 people" in run.output
    assert nsaad(controls, tmp_path / "out", *GROUP, "--participant-label", "p").status == 18


def test_killed_control_is_excluded_and_retried_alone(nsaad, controls, tmp_path, monkeypatch):
    out, prepare = tmp_path / "out", calibrated.prepare_control

    def kill_on(*numbers):
        return lambda scan, *_: (
            os.kill(os.getpid(), signal.SIGKILL) if scan.data.max() in numbers else prepare(scan)
        )

    monkeypatch.setattr(calibrated, "prepare_control", kill_on(1))
    run = nsaad(controls, out, *GROUP)
    assert run.status == 65
    assert "sub-c1 was left out: its process was killed" in run.output
    assert f"{out}/logs/work/controls holds images of the controls' brains" in run.output
    monkeypatch.setattr(calibrated, "prepare_control", kill_on(0, 2, 3))
    assert nsaad(controls, out, *GROUP).status == 0
    assert len(nsaad_bids.load_model(out / "model").controls) == 4


def test_participant_skips_a_control_under_any_name(nsaad, controls, dataset, tmp_path):
    out = tmp_path / "out"
    assert nsaad(controls, out, *GROUP).status == 0
    (controls / "sub-p/anat/sub-p_T1w.nii.gz").unlink()
    dataset({"sub-p/anat/sub-p_T1w.nii": gzip.decompress(make_stub_image(2))})
    run = nsaad(controls, out, "participant")
    assert run.status == 0
    assert "trained on them: sub-c0, sub-c1, sub-c2, sub-c3, sub-p." in run.output
    assert not list(out.glob("sub-*"))
    with (out / "summary.tsv").open() as table:
        assert {row["status"] for row in csv.DictReader(table, delimiter="\t")} == {"control"}


def test_trained_model_takes_over_from_the_recorded_one(nsaad, controls, tmp_path, monkeypatch):
    install_stub_detector(monkeypatch)
    study = Study(tmp_path, nsaad)
    study.write_input("sub-p", generate_stub_scan(1))
    study.run("participant", "--participant-label", "p", "--model-dir", "built-in")
    study.run(*GROUP)
    study.run("participant")
    assert study.read_sidecar("sub-p")["ModelId"] == nsaad_bids.load_model(study.out / "model").id


def test_template_names_the_space_and_must_be_symmetric(tmp_path):
    atlas = load_builtin_atlas()
    path = tmp_path / "tpl-Other_T1w.nii.gz"
    to_nifti(atlas.to_volume(atlas.head)).to_filename(path)
    chosen = select_atlas("nsaad", path)
    assert chosen.space == "Other"
    assert chosen.output_grid.matches(atlas.grid)
    to_nifti(atlas.to_volume(np.roll(atlas.head, 1, axis=0))).to_filename(path)
    with pytest.raises(DatasetError, match="symmetric ICBM 2009"):
        select_atlas("saad", path)
