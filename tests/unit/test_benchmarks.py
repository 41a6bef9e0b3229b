import json
import re
import subprocess

import numpy as np
import pytest

from benchmarks import datasets
from benchmarks.accuracy import SETS, merge_results, score_scan
from benchmarks.harness import ScanOutputs
from benchmarks.tables import print_tables
from nsaad_bids.files import write_file
from nsaad_bids.imaging.nifti import serialize_nifti, to_nifti
from nsaad_bids.imaging.volume import Volume


def build_slab(start, stop):
    """Return a mask of 0.1 ml for each index from `start` to `stop`."""
    data = np.zeros((20, 10, 10), np.uint8)
    data[start:stop] = 1
    return Volume(data, np.eye(4))


def test_every_source_is_pinned_and_every_set_has_sources():
    rows = datasets.read_table(datasets.SOURCE_TABLE)
    assert all(re.fullmatch("[0-9a-f]{40}", row["commit"]) for row in rows)
    assert len({(row["dataset"], row["subject"]) for row in rows}) == len(rows)
    assert {evaluation_set.dataset for evaluation_set in SETS.values()} <= {row["dataset"] for row in rows}


@pytest.mark.parametrize("source", ["clone", "download"])
def test_dataset_is_built_from_the_pinned_commit(tmp_path, monkeypatch, source):
    clone = tmp_path / "lab+scans/repo"
    content = to_nifti(build_slab(0, 5)).to_bytes()
    write_file(clone / "raw data/t1.nii", content)
    git = ["git", "-C", clone, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add a scan"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    (clone / "raw data/t1.nii").write_text("a later version")
    write_file(tmp_path / "server/lab/scans" / commit / "raw data/t1.nii", content)
    monkeypatch.setattr(
        datasets, "DOWNLOAD_URL", (tmp_path / "server").as_uri() + "/{repository}/{commit}/{path}"
    )
    rows = f"one\t01\tlab/scans\t{commit}\traw data/t1.nii\t\nbroken\t01\tlab/scans\t{commit}\tabsent.nii\t\n"
    write_file(tmp_path / "table.tsv", "dataset\tsubject\trepository\tcommit\tT1w\ttransform\n" + rows)
    monkeypatch.setattr(datasets, "SOURCE_TABLE", tmp_path / "table.tsv")

    store = datasets.DatasetStore(tmp_path / "built", clone_directory=tmp_path if source == "clone" else None)
    np.testing.assert_array_equal(
        datasets.read_volume(store.get_dataset("one"), "sub-01").data, build_slab(0, 5).data
    )
    with pytest.raises(SystemExit, match=r"absent\.nii"):
        store.get_dataset("broken")
    assert not datasets.is_complete(tmp_path / "built/broken")


def test_tables_count_refusals_as_misses_and_false_alarms(tmp_path, capsys):
    scans = [
        ScanOutputs(tmp_path / "output", "sub-a", "ok"),
        ScanOutputs(tmp_path / "output", "sub-b", "refused"),
    ]
    for scan in scans:
        datasets.write_volume(build_slab(0, 10), tmp_path / "patients", scan.subject, "lesion")
    write_file(scans[0].get_path("desc-anomaly_mask.nii.gz"), serialize_nifti(to_nifti(build_slab(0, 5))))
    for name, dataset in (("glioma-report", "patients"), ("ms-flair", "patients"), ("ixi-test", "healthy")):
        metrics = [score_scan(scan, tmp_path / dataset, SETS[name]) for scan in scans]
        set_results = {"version": "1", "pipeline_version": 1, "model_id": "abc", "scans": metrics}
        merge_results(tmp_path / "results.json", name, set_results)
    print_tables(json.loads((tmp_path / "results.json").read_text()))
    output = capsys.readouterr().out
    assert "| Gliomas | 1 of 2 (1% to 99%) | 0.33 (0.00 to 0.67) | 0.25 |" in output
    assert "with FLAIR (tuned) | 1 of 2 (1% to 99%) | 0.33 (0.00 to 0.67) | 0.25 |" in output
    assert "| Whole heads at 2 mm | 2 of 2 (16% to 100%) | 0.2, 0.5 |" in output
