import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nsaad_bids.errors import ModelError, OptionError, OutputError
from nsaad_bids.files import hash_json
from nsaad_bids.model import serialization
from nsaad_bids.model.manifest import FORMAT, ExcludedControl
from nsaad_bids.model.serialization import load_model, save_model

FORMAT_1_MODEL = Path(__file__).parents[1] / "fixtures" / "model_of_format_1"


@pytest.fixture
def stub_model():
    """A model with small arrays, which is quick to write and cannot detect."""
    return replace(
        load_model(FORMAT_1_MODEL),
        arrays={"weights": np.arange(6.0).reshape(2, 3)},
        network_tensors={"unet": {"stem": np.ones((2, 2), np.float16)}},
        left_out=(ExcludedControl("sub-é", "a reason"),),
    )


def perturb_weights(model):
    return replace(model, arrays={"weights": model.arrays["weights"] + 1})


def rewrite_manifest(directory, **changes):
    document = json.loads((directory / "model.json").read_text()) | changes
    del document["checksum"]
    (directory / "model.json").write_text(json.dumps(document | {"checksum": hash_json(document)}))


def test_model_round_trips_through_a_moved_directory(stub_model, tmp_path):
    save_model(stub_model, tmp_path / "source")
    loaded = load_model(shutil.move(tmp_path / "source", tmp_path / "destination"))
    for attribute in ("config", "controls", "left_out", "detector", "pipeline_version"):
        assert getattr(loaded, attribute) == getattr(stub_model, attribute)
    np.testing.assert_equal(loaded.arrays, stub_model.arrays)
    np.testing.assert_equal(loaded.network_tensors, stub_model.network_tensors)
    assert replace(loaded).id == loaded.id == stub_model.id


def test_migrated_model_keeps_its_id_tensors_and_stored_keys(tmp_path):
    migrated = load_model(FORMAT_1_MODEL)
    save_model(migrated, tmp_path)
    old, new = (json.loads((path / "model.json").read_text()) for path in (FORMAT_1_MODEL, tmp_path))
    assert (old["format"], new["format"], new["pipeline_version"]) == (1, 2, 1)
    assert new.keys() - old.keys() == {"pipeline_version", "detector"} and old.keys() < new.keys()
    for key in ("id", "recipe", "atlas", "controls", "left_out"):
        assert new[key] == old[key]
    np.testing.assert_equal(load_model(tmp_path).network_tensors, migrated.network_tensors)


def test_id_depends_on_content_but_not_on_false_alarm_rate(stub_model):
    assert replace(stub_model, config=replace(stub_model.config, false_alarm_rate=0.2)).id == stub_model.id
    changes = {
        "arrays": perturb_weights(stub_model).arrays,
        "controls": stub_model.controls[1:],
        "config": replace(stub_model.config, registration="affine"),
        "network_tensors": {"unet": {"stem": np.zeros((2, 2), np.float16)}},
        "detector": stub_model.detector | {"channels": stub_model.detector["channels"][1:]},
    }
    for name, value in changes.items():
        assert replace(stub_model, **{name: value}).id != stub_model.id, name


def test_subject_with_two_scans_counts_once_with_the_higher_score(stub_model):
    control = stub_model.controls[0]
    extended = replace(stub_model, controls=(*stub_model.controls, replace(control, name="run-2", score=9.0)))
    assert len(extended.calibration) == len(stub_model.calibration)
    assert extended.calibration[-1] == 9.0 and control.score not in extended.calibration


def test_large_array_is_memory_mapped(stub_model, tmp_path):
    array = np.ones(serialization.MAX_COMPRESSED_BYTES + 1, np.uint8)
    save_model(replace(stub_model, arrays={"maps": array}), tmp_path)
    assert isinstance(load_model(tmp_path).arrays["maps"], np.memmap)


def test_error_names_any_damaged_or_missing_file(stub_model, tmp_path):
    save_model(stub_model, tmp_path)
    for path in list(tmp_path.iterdir()):
        original = path.read_bytes()
        modified = original.replace(b"sub-1", b"sub-9") if path.suffix == ".json" else b""
        for damaged in (original[:-9], modified):
            path.write_bytes(damaged)
            with pytest.raises(ModelError, match=f"damaged: {path.name}"):
                load_model(tmp_path)
        path.unlink()
        with pytest.raises(ModelError, match=path.name):
            load_model(tmp_path)
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": FORMAT + 1}, f"newer than this release.*format {FORMAT + 1}"),
        ({"recipe": {}}, "does not follow the model schema"),
        ({"files": [{"file": "../notes.npy"}]}, "not a model's data file"),
    ],
)
def test_unsupported_manifest_is_rejected(stub_model, tmp_path, changes, message):
    save_model(stub_model, tmp_path)
    rewrite_manifest(tmp_path, **changes)
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("has_previous_model", [False, True])
def test_save_is_atomic(stub_model, tmp_path, monkeypatch, has_previous_model):
    directory, replace_path = tmp_path / "model", Path.replace
    if has_previous_model:
        save_model(stub_model, directory)

    def fail_on_manifest(path, target):
        if target.name == "model.json":
            raise OSError(28, "No space left on device")
        return replace_path(path, target)

    monkeypatch.setattr(Path, "replace", fail_on_manifest)
    with pytest.raises(OutputError, match="No space left"):
        save_model(perturb_weights(stub_model), directory)
    assert load_model(directory).id == stub_model.id if has_previous_model else not any(tmp_path.iterdir())


def test_replacing_a_model_removes_only_its_data_files(stub_model, tmp_path):
    save_model(stub_model, tmp_path)
    (tmp_path / "method-notes.npy").write_text("user data")
    file_count = len(list(tmp_path.iterdir()))
    save_model(perturb_weights(stub_model), tmp_path)
    assert load_model(tmp_path).id == perturb_weights(stub_model).id
    assert len(list(tmp_path.iterdir())) == file_count
    assert (tmp_path / "method-notes.npy").read_text() == "user data"


@pytest.mark.parametrize("name", ["report.html", "model.json", "notes.txt"])
def test_save_refuses_directory_with_other_files(stub_model, tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(OptionError, match=f"not a model directory.*{name}"):
        save_model(stub_model, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "user data"}
