import base64
import csv
import gzip
import hashlib
import io
import json
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import nibabel as nb
import numpy as np
from bids import BIDSLayout
from nibabel.orientations import axcodes2ornt
from nibabel.processing import resample_from_to
from PIL import Image
from scipy import ndimage

import nsaad_bids
from tests.conftest import skip_or_fail
from tests.fixtures.application import PATIENT_NAME, SPACE, read_voxels
from tests.fixtures.cohort import PRIVATE_CELLS
from tests.fixtures.stub_detector import generate_stub_scan

GOLDEN_FORMATS = Path(__file__).parents[1] / "fixtures" / "golden_formats.json"
# Label images and scores may extend this far past the brain, which is well short of the face.
MAX_DISTANCE_FROM_BRAIN_MM = 20


def compute_dice(first, second):
    return 2 * np.sum((first > 0) & (second > 0)) / (np.sum(first > 0) + np.sum(second > 0))


def decompress_files(study):
    return {
        name: gzip.decompress(data) if name.endswith(".gz") else data
        for name, data in study.read_files().items()
    }


def describe_formats(study):
    """Return each file's name, with its keys if it is a sidecar and its columns if it is a table."""
    formats = {}
    for name, content in study.read_files().items():
        if name.startswith(("model/", "sub-01/figures/")):
            continue
        fields = []
        if name.endswith(".tsv"):
            fields = content.decode().partition("\n")[0].split("\t")
        elif name.endswith(".json") and not name.startswith("summary"):
            sidecar = json.loads(content)
            fields = sorted([*sidecar, *(f"Quality.{key}" for key in sidecar.get("Quality", ()))])
        # The loads have a column for each region of the atlas.
        formats[name] = " ".join([*fields[:2], fields[-1]] if "loads.tsv" in name else fields)
    return formats


def test_files_keys_and_columns_match_the_golden_list(finished, tmp_path):
    """These names are public. After an intended addition, copy the file that the failure names."""
    actual = tmp_path / GOLDEN_FORMATS.name
    actual.write_text(json.dumps(describe_formats(finished), indent=2) + "\n")
    assert json.loads(actual.read_text()) == json.loads(GOLDEN_FORMATS.read_text()), actual


def test_sidecar_table_and_mask_agree(finished, model):
    sidecar, mask = finished.read_sidecar("sub-01"), finished.read_mask("sub-01")
    with finished.get_path("sub-01", "desc-anomaly_dseg.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert (sidecar["Status"], sidecar["ModelId"], sidecar["BuiltInModel"]) == ("ok", model.id, False)
    assert sidecar["Sources"] == ["bids:raw:sub-01/anat/sub-01_T1w.nii.gz"]
    assert sidecar["MaskChecksum"] == hashlib.sha256(finished.get_path("sub-01").read_bytes()).hexdigest()
    assert (sidecar["Findings"], round(1 / sidecar["PValue"])) == (len(rows), 21)
    np.testing.assert_allclose(sidecar["VolumeMl"], mask.sum() * 0.008, atol=1e-3)
    assert (rows[0]["side"], rows[0]["intensity"]) == ("left", "darker")
    np.testing.assert_allclose(
        [float(rows[0][f"{axis}_template_mm"]) for axis in "xyz"], [-34, -12, 22], atol=4
    )
    assert np.array_equal(read_voxels(finished.get_path("sub-01", "desc-anomaly_dseg.nii.gz")) > 0, mask)
    assert np.array_equal(finished.read_mask("sub-01", "automatic"), mask)


def test_no_output_holds_a_path_a_header_text_or_an_unrequested_column(finished, examined):
    assert PATIENT_NAME.encode() in gzip.decompress(finished.get_input("sub-01").read_bytes())
    files = decompress_files(examined)
    assert b"Oslo" in files["summary.html"]
    for name, content in files.items():
        for secret in (str(examined.root.parent), PATIENT_NAME, *PRIVATE_CELLS):
            assert secret.encode() not in content, name
        assert name.endswith(".html") or b"Oslo" not in content, name
    assert not any(
        cell in path.read_text() for path in examined.out.glob("logs/*.*") for cell in PRIVATE_CELLS
    )


def test_no_image_shows_the_face(finished, model):
    scan, brain = (
        nb.load(finished.get_input("sub-01")),
        nb.load(finished.get_path("sub-01", "desc-parts_dseg.nii.gz")),
    )
    is_far = ndimage.distance_transform_edt(brain.get_fdata() == 0, sampling=2) > MAX_DISTANCE_FROM_BRAIN_MM
    assert np.count_nonzero(scan.get_fdata()[is_far] == 500) > 5000, "the input must have a face"
    atlas_distance_mm = ndimage.distance_transform_edt(
        ~model.atlas.brain, sampling=model.atlas.grid.spacing_mm
    )
    is_near_in_template = nb.Nifti1Image(
        np.uint8(atlas_distance_mm <= MAX_DISTANCE_FROM_BRAIN_MM), model.atlas.affine
    )
    for path in finished.get_path("sub-01").parent.glob("*.nii.gz"):
        image = nb.load(path)
        if "space-" in path.name:
            image = image.slicer[::2, ::2, ::2]
            outside = read_voxels_outside(image, is_near_in_template)
        else:
            outside = image.get_fdata()[is_far]
        assert not outside.any(), path.name

    # Each picture is cropped to the brain's bounding box, whose corners hold the face, scalp or neck.
    pages = b"".join(
        content for name, content in finished.read_files().items() if name.startswith(("sub", "summary."))
    )
    pictures = set(re.findall(rb"data:image/\w+;base64,([\w+/=]+)", pages))
    assert len(pictures) > 10
    for picture in pictures:
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(picture))).convert("L"))
        assert pixels[np.ix_([0, -1], [0, -1])].max() < 30


def read_voxels_outside(image, mask):
    return image.get_fdata()[resample_from_to(mask, image, order=0).get_fdata() == 0]


def test_images_lie_on_the_exact_input_grid(stub_study):
    path = stub_study.get_input("sub-01")
    scan = nb.load(path).as_reoriented(axcodes2ornt("PIL"))
    scan.set_qform(scan.affine + np.eye(4, k=3), 1)
    scan.to_filename(path)
    stub_study.run("participant", "--participant-label", "01")
    images = {each.name: nb.load(each) for each in stub_study.out.glob("sub-01/anat/sub-01_desc-*.nii.gz")}
    assert len(images) >= 6
    for image in images.values():
        assert image.shape == scan.shape
        for field in ("sform_code", "srow_x", "srow_y", "srow_z", "qform_code", "qoffset_x", "quatern_b"):
            assert np.array_equal(image.header[field], nb.load(path).header[field])


def test_images_have_their_documented_data_types(finished):
    endings = {
        "desc-anomaly_mask": "uint8",
        "desc-anomaly_score": "float32",
        f"space-{SPACE}_desc-preproc_T1w": "uint8",
    }
    for ending, expected in endings.items():
        assert nb.load(finished.get_path("sub-01", f"{ending}.nii.gz")).get_data_dtype() == expected


APPLY_WITH_ANTS = """
import sys, ants
fixed, moving, transform, out = sys.argv[1:]
ants.apply_transforms(ants.image_read(fixed), ants.image_read(moving), [transform]).to_file(out)
"""


def test_ants_applies_the_transforms(finished, ants_python, tmp_path):
    native = finished.get_path("sub-01")
    template = finished.get_path("sub-01", f"space-{SPACE}_desc-anomaly_mask.nii.gz")
    # The way back to native space interpolates the mask a second time.
    cases = ((template, native, f"T1w_to-{SPACE}", 0.995), (native, template, f"{SPACE}_to-T1w", 0.95))
    for fixed, moving, direction, min_dice in cases:
        transform = finished.get_path("sub-01", f"from-{direction}_mode-image_xfm.h5")
        warped = tmp_path / "warped.nii.gz"
        subprocess.run([ants_python, "-Ic", APPLY_WITH_ANTS, fixed, moving, transform, warped], check=True)
        assert compute_dice(read_voxels(warped) >= 0.5, read_voxels(fixed)) >= min_dice


def test_bids_validator_accepts_the_output(stub_study, finished):
    study, validator = stub_study, shutil.which("bids-validator-deno", path=sysconfig.get_path("scripts"))
    if validator is None:
        skip_or_fail("needs bids-validator-deno")
    derivative = study.get_path("sub-04_ses-a_run-1_space-MNI152Lin", "desc-preproc_T1w.nii.gz", study.bids)
    derivative.parent.mkdir(parents=True)
    derivative.write_bytes(generate_stub_scan(4))
    study.write_input("sub-03", b"")
    study.run("participant", status=65)
    study.run("summary", "--review", study.write_ratings({"sub-02": "accepted"}), status=65)
    study.edit_mask("sub-02", np.zeros_like)
    study.run("summary", status=65)
    shutil.rmtree(study.out / "sub-01")
    shutil.copytree(finished.out / "sub-01", study.out / "sub-01")
    run = subprocess.run([validator, study.out, "--format", "json"], capture_output=True, text=True)
    report = json.loads(run.stdout)
    assert [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"] == []
    assert {"01", "02", "04"} <= set(report["summary"]["subjects"])


def test_pybids_gives_each_mask_its_own_metadata(stub_study):
    study = stub_study
    for seed, name in enumerate(("sub-04_ses-a", "sub-04_ses-a_run-2"), start=4):
        study.write_input(name, generate_stub_scan(seed))
    study.run("participant")
    study.run("summary", "--review", study.write_ratings({"sub-01": "accepted"}))
    layout = BIDSLayout(study.out, validate=False, config=["bids", "derivatives"])
    masks = layout.get(suffix="mask", space=SPACE, desc=["anomaly", "final"], extension=".nii.gz")
    assert len(masks) == 10
    for mask in masks:
        metadata = mask.get_metadata()
        assert metadata["SpatialReference"].startswith("https://")
        assert metadata["MaskChecksum"] == hashlib.sha256(Path(mask.path).read_bytes()).hexdigest()


def test_one_core_gives_the_same_outputs_as_two(nsaad, finished, tmp_path):
    options = ("--nprocs", "1", "--model-dir", finished.out / "model", "--participant-label", "01")
    assert nsaad(finished.bids, tmp_path, "participant", *options).status == 0
    expected = {
        name: data for name, data in finished.read_files().items() if "/anat/" in name and "xfm" not in name
    }
    assert {name: (tmp_path / name).read_bytes() for name in expected} == expected


def test_python_gives_the_same_mask_as_the_command(finished):
    scan = nb.load(finished.get_input("sub-01"))
    result = nsaad_bids.detect(scan, finished.out / "model")
    assert np.array_equal(result.mask.affine, scan.affine)
    assert np.array_equal(result.mask.dataobj, read_voxels(finished.get_path("sub-01")))
