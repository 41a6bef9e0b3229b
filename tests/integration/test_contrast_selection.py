"""Which contrasts reach the detector, and how the outputs record them and the examined volume."""

import json
import shutil

import nibabel as nb
import numpy as np

from tests.fixtures.application import SPACE
from tests.fixtures.stub_detector import generate_stub_scan


def write_contrast(study, suffix, content):
    study.get_path("sub-01", f"{suffix}.nii.gz", study.bids).write_bytes(content)


def test_added_or_changed_contrast_is_processed_and_recorded(study):
    write_contrast(study, "T2w", b"")
    for seed in (7, 8):
        write_contrast(study, "FLAIR", generate_stub_scan(seed))
        assert "1 to do" in study.run("participant")
    flair = "bids:raw:sub-01/anat/sub-01_FLAIR.nii.gz"
    sidecar = study.read_sidecar("sub-01")
    assert (sidecar["Contrasts"], sidecar["Sources"][1:]) == (["T1w", "FLAIR"], [flair])
    assert json.loads(study.get_path("sub-01", "desc-preproc_FLAIR.json").read_text())["Sources"] == [flair]
    assert not study.get_path("sub-01", "desc-preproc_T2w.nii.gz").exists()
    for table in ("summary", "summary_final"):
        assert list(study.read_column("contrasts", table).values()) == ["T1w+FLAIR", "T1w", "T1w"]
    assert "2 from T1w, 1 from T1w+FLAIR" in study.run("summary")


def test_ignored_contrast_stays_ignored_until_reset(study):
    write_contrast(study, "FLAIR", generate_stub_scan(7))
    study.run("participant")
    assert "1 to do" in study.run("participant", "--ignore", "flair")
    assert not list(study.out.rglob("*FLAIR*"))
    assert "0 to do" in study.run("participant")
    study.run("participant", "--reset-settings", "contrasts")
    assert study.read_sidecar("sub-01")["Contrasts"] == ["T1w", "FLAIR"]


def test_dropped_contrast_keeps_the_results(study):
    write_contrast(study, "FLAIR", generate_stub_scan(7))
    study.run("participant")
    write_contrast(study, "FLAIR", b"/annex/objects/MD5E-s1--0.nii.gz\n")
    assert "0 to do" in study.run("participant")
    assert study.read_sidecar("sub-01")["Contrasts"] == ["T1w", "FLAIR"]


def test_unexamined_region_has_no_load_even_without_figures(stub_study):
    study = stub_study
    study.write_input("sub-01", generate_stub_scan(1, is_truncated=True))
    study.run("participant")
    unexamined = nb.load(study.get_path("sub-01", f"space-{SPACE}_desc-unexamined_mask.nii.gz"))
    regions = np.where(unexamined.get_fdata() > 0, 1, 2 * study.read_mask("sub-01", "coverage", SPACE))
    atlas = study.root / "atlas-levels_dseg.nii.gz"
    nb.Nifti1Image(regions.astype(np.uint8), unexamined.affine).to_filename(atlas)
    for _ in range(2):
        study.run("summary", "--atlas", atlas)
        rows = study.read_table("summary_atlas-levels_loads")
        assert (rows["sub-01"]["region_1"], rows["sub-02"]["region_1"]) == ("n/a", "0")
        assert float(rows["sub-01"]["region_2"]) > 0
        shutil.rmtree(study.out / "sub-01" / "figures")
