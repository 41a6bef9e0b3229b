import subprocess
import sys
import tempfile

import nibabel as nb
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from nsaad_bids.errors import OptionError, ScanFailed
from nsaad_bids.imaging.filters import apply_gaussian_filter, dilate_mask
from nsaad_bids.imaging.itk import write_transform
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import Grid, Volume, build_translation
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.preprocessing.pipeline import align_scan, warp_scan
from nsaad_bids.registration.engines import ENGINES, DeformableConfig, load_engine


def build_pose(degrees, shift_mm):
    matrix = build_translation(shift_mm)
    matrix[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return matrix


def build_centered_grid(shape, axes):
    matrix = np.eye(4)
    matrix[:3, :3] = axes
    return Grid(shape, matrix @ build_translation(-(np.array(shape) - 1) / 2))


SHEARED = build_centered_grid((56, 56, 44), [[2, 0.2, 0], [0, 2, 0.1], [0, 0, 2.5]])
LEFT_HANDED = build_centered_grid((70, 70, 70), np.diag([-2, 2, 2]))
RADIUS_MM = np.linalg.norm(SHEARED.get_points_mm(), axis=-1)
MASK = Volume(RADIUS_MM < 44, SHEARED.affine)
POINTS_MM = SHEARED.get_points_mm()[RADIUS_MM < 32]
INITIAL = Transform(build_pose((5, 0, -8), (4, -3, 2)))


@pytest.fixture(params=list(ENGINES))
def engine(request, tmp_path, monkeypatch, capfd):
    """Also checks that the engine prints nothing and leaves no file."""
    name = request.param
    if name == "ants":
        request.getfixturevalue("ants_python")
    elif name == "elastix":
        pytest.importorskip("itk")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    engine = load_engine(name)
    if name == "elastix":
        monkeypatch.setattr(engine, "SPACING_MM", 2.0)
        monkeypatch.setitem(engine.AFFINE, "MaximumNumberOfIterations", 150)
        monkeypatch.setitem(engine.BSPLINE, "MaximumNumberOfIterations", 400)
        monkeypatch.setitem(engine.BSPLINE, "FinalGridSpacingInPhysicalUnits", 12)
        monkeypatch.setitem(engine.BSPLINE, "NumberOfResolutions", 3)
    yield engine
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr().out == ""


def generate_pair(truth):
    blobs = apply_gaussian_filter(np.random.default_rng(0).normal(size=LEFT_HANDED.shape), 3)
    moving = Volume(1 + np.tanh(blobs / blobs.std()), LEFT_HANDED.affine)
    return resample(moving, SHEARED, truth), moving


def compute_error_mm(actual, truth):
    return np.linalg.norm(actual(POINTS_MM) - truth(POINTS_MM), axis=-1).mean()


def test_affine_is_recovered_between_sheared_and_left_handed_grids(engine):
    truth = Transform(INITIAL.affine @ build_pose((3, -2, 2), (2, 3, -2)) @ np.diag([1.04, 0.97, 1, 1]))
    assert compute_error_mm(INITIAL, truth) > 4
    assert compute_error_mm(engine.register_affine(*generate_pair(truth), MASK, INITIAL), truth) < 0.5


def test_deformation_is_recovered_and_initial_affine_is_kept(engine):
    bump = np.exp(-0.5 * (RADIUS_MM / 30) ** 2)
    truth = Transform(INITIAL.affine, Volume(np.multiply.outer([4, -3, 2], bump), SHEARED.affine))
    actual = engine.register_deformable(*generate_pair(truth), MASK, INITIAL, DeformableConfig())
    assert compute_error_mm(INITIAL, truth) > 3.5
    assert compute_error_mm(actual, truth) < 1
    np.testing.assert_array_equal(actual.affine, INITIAL.affine)
    np.testing.assert_allclose(actual.displacement.grid.spacing_mm, DeformableConfig().spacings_mm[-1])


@pytest.mark.parametrize(
    ("name", "command"), [("ants", "/ants/bin/python -m pip install antspyx"), ("elastix", r'".\[elastix]"')]
)
def test_missing_engine_error_gives_install_command(name, command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setitem(sys.modules, "itk", None)
    monkeypatch.delitem(sys.modules, f"nsaad_bids.registration.{name}", raising=False)
    with pytest.raises(OptionError, match=command):
        load_engine(name)


def test_elastix_agrees_with_fast_engine_on_real_head(real_data):
    pytest.importorskip("itk")
    scan = read_image(real_data / "ixi-train/sub-IXI014/anat/sub-IXI014_T1w.nii.gz").volume
    atlas = load_builtin_atlas()
    aligned = [align_scan(scan, atlas, name) for name in ("elastix", "fast")]
    # Affines that fit a head equally well differ by millimeters, so both get the same deformable stage.
    actual, fast = (warp_scan(each, atlas, "fast", DeformableConfig()).template_to_scan for each in aligned)
    assert compute_error_mm(actual, fast) < 2


def test_cost_function_masking_preserves_cavity_volume():
    fixed, moving = generate_pair(INITIAL)
    cavity = np.linalg.norm(LEFT_HANDED.get_points_mm(), axis=-1) < 14
    lesioned = moving.with_data(np.where(cavity, 0, moving.data))
    excluded = dilate_mask(resample(moving.with_data(cavity), SHEARED, INITIAL).data > 0, 1)
    mask = MASK.with_data(MASK.data & ~excluded)
    warp = load_engine("fast").register_deformable(fixed, lesioned, mask, INITIAL, DeformableConfig())
    np.testing.assert_allclose(warp.inverse(warp(POINTS_MM)), POINTS_MM, atol=0.5)
    warped_cavity = resample(moving.with_data(cavity), SHEARED, warp).data
    assert warped_cavity.sum() * SHEARED.voxel_ml == pytest.approx(
        cavity.sum() * LEFT_HANDED.voxel_ml, rel=0.1
    )


def test_ants_crash_is_a_failure_not_a_refusal(ants_python, monkeypatch, tmp_path):
    engine = load_engine("ants")
    (tmp_path / "crash.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr(engine, "PROGRAM", tmp_path / "crash.py")
    with pytest.raises(ScanFailed, match="status 3"):
        engine.register_affine(*generate_pair(INITIAL), MASK, INITIAL)


def test_elastix_crash_is_a_failure_not_a_refusal(monkeypatch):
    pytest.importorskip("itk")
    engine = load_engine("elastix")
    monkeypatch.setitem(engine.AFFINE, "Optimizer", "Undefined")
    with pytest.raises(ScanFailed, match="elastix"):
        engine.register_affine(*generate_pair(INITIAL), MASK, INITIAL)


def test_ants_applies_transform_file_to_scan_whose_qform_differs(ants_python, tmp_path):
    _, volume = generate_pair(INITIAL)
    scan = nb.Nifti1Image(volume.data, volume.affine)
    scan.set_qform(build_pose((0, 0, 10), (0, 31, 0)) @ volume.affine, 1, update_affine=False)
    scan.to_filename(tmp_path / "scan.nii")
    expected = resample(volume, build_centered_grid((20, 20, 20), 3 * np.eye(3)), INITIAL)
    nb.Nifti1Image(expected.data, expected.affine).to_filename(tmp_path / "template.nii")
    write_transform(INITIAL, tmp_path / "xfm.h5", output_correction=read_image(scan).itk_correction)
    program = (
        "import ants; fixed, moving = map(ants.image_read, ('template.nii', 'scan.nii'));"
        "ants.apply_transforms(fixed, moving, ['xfm.h5']).to_file('warped.nii')"
    )
    subprocess.run(
        [ants_python, "-I", "-c", program], cwd=tmp_path, env={"MPLCONFIGDIR": str(tmp_path)}, check=True
    )
    np.testing.assert_allclose(nb.load(tmp_path / "warped.nii").get_fdata(), expected.data, atol=1e-3)
