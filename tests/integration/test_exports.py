import json
import shutil
import subprocess
import sysconfig

import nibabel as nb
import numpy as np
import pytest
from bids import BIDSLayout, BIDSLayoutIndexer
from bids.layout import Query
from scipy import ndimage

from nsaad_bids.analysis.filling import BLEND_LIMIT_MM
from nsaad_bids.cli.main import main
from tests.fixtures.stroke_study import EMPTY_SCAN, SCANS, get_modification_times, read_data

ROI_ENDING = "label-lesion_roi.nii.gz"
SCAN_NAMES = ("sub-01", "sub-02_ses-1", "sub-03", "sub-04")


def list_validation_errors(dataset):
    validator = shutil.which("bids-validator-deno", path=sysconfig.get_path("scripts"))
    report = json.loads(subprocess.run([validator, dataset, "--format", "json"], capture_output=True).stdout)
    assert "01" in report["summary"]["subjects"]
    return [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"]


def test_filled_dataset_is_valid_and_changes_only_lesion(strokes):
    filled = strokes.root / "filled"
    strokes.summarize("--export-filled", filled)
    assert list_validation_errors(filled) == []
    assert sorted(path.relative_to(filled).as_posix() for path in filled.rglob("*.nii*")) == list(SCANS)
    for name, source in zip(SCAN_NAMES, SCANS, strict=True):
        original, actual = nb.load(strokes.bids / source), nb.load(filled / source)
        assert original.dataobj.slope != 1 and actual.get_data_dtype() == np.int16
        assert np.array_equal(actual.affine, original.affine)
        mask = read_data(strokes.get_path(name)) > 0
        distant = ndimage.distance_transform_edt(~mask, original.header.get_zooms()) >= BLEND_LIMIT_MM
        assert np.array_equal(actual.get_fdata()[distant], original.get_fdata()[distant])
        assert actual.get_fdata()[mask].mean() > 2 * original.get_fdata()[mask].mean()
    metadata = json.loads(strokes.get_path("sub-01", "T1w.json", filled).read_text())
    assert metadata == {"MagneticFieldStrength": 3, "EchoTime": 0.004}


def test_rois_copied_over_dataset_are_valid_and_found_by_fmriprep_query(strokes):
    rois = strokes.root / "rois"
    strokes.summarize("--export-roi", rois)
    assert len([path for path in rois.rglob("*") if path.is_file()]) == len(SCANS) + 1
    shutil.copytree(rois, strokes.bids, dirs_exist_ok=True)
    shutil.copy(strokes.bids / next(iter(SCANS)), strokes.bids / EMPTY_SCAN)
    assert (strokes.bids / ".bidsignore").read_text() == "notes.txt\n*lesion_roi.nii.gz\n"
    assert list_validation_errors(strokes.bids) == []
    # All three tools index without validation, and send this query.
    layout = BIDSLayout(strokes.bids, indexer=BIDSLayoutIndexer(validate=False))
    query = {"datatype": "anat", "suffix": "roi", "extension": [".nii", ".nii.gz"], "session": Query.OPTIONAL}
    for name, source in zip(SCAN_NAMES, SCANS, strict=True):
        (path,) = layout.get(return_type="file", subject=name[4:6], **query)
        assert path == str(strokes.get_path(name, ROI_ENDING, strokes.bids))
        assert np.array_equal(nb.load(path).affine, nb.load(strokes.bids / source).affine)
        assert np.array_equal(read_data(path), read_data(strokes.get_path(name)))


def test_exports_follow_final_masks(strokes):
    rois, filled = strokes.root / "exports/rois", strokes.root / "exports/filled"
    options = ("--export-roi", rois, "--export-filled", filled)
    strokes.summarize(*options)
    times = get_modification_times(rois.parent)
    strokes.summarize(*options)
    assert get_modification_times(rois.parent) == times

    labels = ",".join(
        map(str, range(1, strokes.read_table("summary").n_findings.astype("Int64")["sub-01"] + 1))
    )
    ratings = strokes.rate(sub_01=("accepted", labels), sub_03=("rejected", None))
    strokes.edit_mask("sub-04", np.zeros_like)
    strokes.summarize(*options, "--review", ratings)
    assert not (rois / "sub-03").exists() and not (filled / "sub-03").exists()
    for name in ("sub-01", "sub-04"):
        assert not read_data(strokes.get_path(name, ROI_ENDING, rois)).any()
        assert np.array_equal(
            *(read_data(strokes.get_path(name, "T1w.nii.gz", root)) for root in (filled, strokes.bids))
        )
    unchanged = strokes.get_path("sub-02_ses-1", "T1w.nii", filled)
    assert unchanged.stat().st_mtime_ns == times[unchanged]

    paragraph = (strokes.out / "summary_methods.txt").read_text()
    for phrase in (
        "5 scans of 5 participants: 4 examined and 1 refused",
        "1 rater: 1 accepted, 1 rejected and 2 kept",
    ):
        assert phrase in paragraph
    assert (
        "3 scans of 3 participants. Its masks were automatic in 1, edited by hand in 1 and amended"
        in paragraph
    )


def test_export_never_replaces_foreign_or_changed_files(strokes, capfd):
    rois = strokes.root / "rois"
    foreign, changed = (strokes.get_path(name, ROI_ENDING, rois) for name in ("sub-04", "sub-03"))
    foreign.parent.mkdir(parents=True)
    foreign.write_text("manual")
    assert strokes.run("summary", "--export-roi", rois) == 73
    assert foreign.name in capfd.readouterr().err and foreign.read_text() == "manual"
    foreign.unlink()
    changed.write_text("corrected")
    strokes.summarize("--export-roi", rois, "--review", strokes.rate(sub_03=("rejected", None)))
    assert changed.read_text() == "corrected" and foreign.exists()


@pytest.mark.parametrize("directory", ["bids", "bids/sub-01", "out", "out/filled", "link", "linked-subject"])
def test_export_into_input_or_output_is_refused(strokes, directory):
    (strokes.root / "link").symlink_to(strokes.bids)
    (strokes.root / "linked-subject").mkdir()
    (strokes.root / "linked-subject/sub-01").symlink_to(strokes.bids / "sub-01")
    times = get_modification_times(strokes.bids)
    assert strokes.run("summary", "--export-roi", strokes.root / directory) == 2
    assert get_modification_times(strokes.bids) == times and not list(strokes.out.rglob(f"*{ROI_ENDING}"))


def test_missing_input_is_named_and_other_scans_are_filled(strokes, capfd):
    scan = strokes.get_path("sub-01", "T1w.nii.gz", strokes.bids)
    scan.unlink()
    scan.symlink_to("dropped")
    assert strokes.run("summary", "--export-filled", strokes.root / "filled") == 16
    assert "datalad get" in capfd.readouterr().err
    assert len(list((strokes.root / "filled").rglob("*.nii*"))) == len(SCANS) - 1


def test_single_file_exports_as_bids(strokes):
    scan = shutil.copy(strokes.bids / next(iter(SCANS)), strokes.root / "01.nii.gz")
    arguments, filled = [str(scan), str(strokes.root / "single")], strokes.root / "filled"
    assert main([*arguments, "participant", "--nprocs", "1"]) == 0
    assert main([*arguments, "summary", "--export-filled", str(filled)]) == 0
    assert (filled / "sub-01/anat/sub-01_T1w.nii.gz").exists() and list_validation_errors(filled) == []


def test_volumes_table_follows_final_masks(strokes):
    before = strokes.read_table("summary_volumes")
    voxel_ml = 0.008
    intracranial, tissue = (
        read_data(strokes.get_path("sub-04", f"desc-{ending}.nii.gz"))
        for ending in ("intracranial_mask", "tissue_dseg")
    )
    assert before.intracranial_ml["sub-04"] == pytest.approx(intracranial.sum() * voxel_ml, rel=1e-4)
    parts = read_data(strokes.get_path("sub-04", "desc-parts_dseg.nii.gz"))
    for column, label in (("right_cerebrum_ml", 1), ("left_cerebrum_ml", 2)):
        expected_ml = np.count_nonzero(np.isin(tissue, (3, 4)) & (parts == label)) * voxel_ml
        assert before[column]["sub-04"] == pytest.approx(expected_ml, rel=1e-4)
    ventricles_ml = before.loc["sub-04", ["left_lateral_ventricle_ml", "right_lateral_ventricle_ml"]]
    assert 0.3 < ventricles_ml.min() / (np.count_nonzero(tissue == 2) * voxel_ml) < 0.5

    strokes.edit_mask("sub-04", np.zeros_like)
    strokes.summarize("--review", strokes.rate(sub_01=("accepted", 1)))
    change = strokes.read_table("summary_volumes").select_dtypes(float) - before.select_dtypes(float)
    for scan, column in (("sub-01", "left_cerebrum_ml"), ("sub-04", "right_cerebrum_ml")):
        assert (
            change[column][scan] == pytest.approx(-change.volume_ml[scan], rel=0.05)
            and change[column][scan] > 5
        )
        assert change.intracranial_ml[scan] == 0
