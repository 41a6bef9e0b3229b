"""An output directory of release 0.1 opens with all its edits and ratings.

The archive is immutable. Release 0.1 wrote it from four synthetic 3 mm heads at a false-alarm rate of 0.3,
with a small affine model standing in as its built-in one. sub-01 is accepted with a candidate added, sub-02
was edited in place, sub-03 is rejected, and sub-04 is unrated.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from nsaad_bids.model.manifest import BUILTIN_MODEL, read_manifest
from tests.fixtures.application import OTHER_MODEL, SPACE, Study
from tests.fixtures.stub_detector import install_stub_detector

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "output_directory_of_release_0.1.tar.xz"
REVIEWS = {"sub-01": "accepted", "sub-02": "unreviewed", "sub-03": "rejected", "sub-04": "unreviewed"}


@pytest.fixture(scope="module")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def released(extracted_archive, nsaad, tmp_path):
    return Study(shutil.copytree(extracted_archive, tmp_path / "study"), nsaad)


def test_summary_keeps_every_result_and_column(released):
    names = ("summary", "summary_final")
    before = {name: released.read_table(name) for name in names}
    masks = {name: content for name, content in released.read_files().items() if "anomaly_mask.nii" in name}
    final_masks = [released.read_mask("sub-01", "final", space) for space in (None, SPACE)]
    released.run("summary", "--review", released.root / "review_Ann.tsv")
    for name in names:
        actual = released.read_table(name)
        assert actual.keys() == before[name].keys()
        for scan, row in before[name].items():
            assert row.items() <= actual[scan].items()
    assert masks.items() <= released.read_files().items()
    for space, expected in zip((None, SPACE), final_masks, strict=True):
        assert np.array_equal(released.read_mask("sub-01", "final", space), expected)
    assert not (released.out / "superseded").exists()
    assert (released.out / "summary_marks.tsv").read_text().count("\n") == 3


def test_participant_recomputes_only_the_unrated_scans(released):
    accepted, edited = released.read_mask("sub-01", "final"), released.get_path("sub-02").read_bytes()
    assert "2 to do" in released.run("participant", "--dry-run")
    output = released.run("participant")
    assert "--false-alarm-rate 0.3" in output
    assert "different models" in output
    old_id, new_id = "0123456789abcdef", read_manifest(BUILTIN_MODEL).id
    assert list(released.read_column("model_id").values()) == [old_id, new_id, old_id, new_id]
    assert released.read_sidecar("sub-04")["FalseAlarmRate"] == 0.3
    assert released.read_column("review") == REVIEWS
    assert np.array_equal(released.read_mask("sub-01", "final"), accepted)
    assert released.get_path("sub-02").read_bytes() == edited
    assert released.get_path("sub-02", "desc-automatic_mask.nii.gz").exists()
    assert "0 to do" in released.run("participant")


def test_unseen_edit_and_swapped_inputs_are_noticed(released, monkeypatch):
    install_stub_detector(monkeypatch)
    automatic, misplaced = released.read_mask("sub-04"), released.read_mask("sub-02")
    edited = released.edit_mask("sub-04", lambda mask: np.roll(mask, 2, axis=1))
    shutil.copy(released.get_input("sub-03"), released.get_input("sub-02"))
    assert "The input has changed since it was processed: sub-02." in released.run("summary", status=65)
    assert np.array_equal(released.read_mask("sub-04"), edited)
    assert np.array_equal(released.read_mask("sub-04", "automatic"), automatic)
    released.run("participant", "--participant-label", "02")
    assert released.read_sidecar("sub-02")["Edited"] is None
    assert np.array_equal(released.read_superseded_masks("sub-02", "edited"), [misplaced])


def test_unrecorded_model_must_be_named(released):
    for path in released.out.glob("sub-*/anat/sub-0?_desc-anomaly_mask.json"):
        path.write_text(path.read_text().replace('"BuiltInModel": true', '"BuiltInModel": false'))
    before = released.read_files()
    assert "Pass it with --model-dir" in released.run("participant", status=16)
    assert released.read_files() == before
    assert "4 to do" in released.run("participant", "--dry-run", "--model-dir", OTHER_MODEL)
