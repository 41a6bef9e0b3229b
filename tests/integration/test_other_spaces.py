import json
import re
import shlex
from pathlib import Path

import nibabel as nb
import numpy as np
import pytest
import SimpleITK as sitk
from nilearn.datasets import load_mni152_template
from PIL import Image

from nsaad_bids.cli.main import main
from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.derivatives.digest import encode_mask
from nsaad_bids.imaging.metrics import compute_segmentation_metrics
from nsaad_bids.imaging.nifti import read_image, to_nifti
from nsaad_bids.imaging.transforms import resample, resample_mask, sample_volume
from nsaad_bids.imaging.volume import Grid, Volume, build_translation
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.preprocessing.spaces import load_standard_grid, load_warp, register_template
from tests.fixtures.stroke_study import (
    LEFT_CENTRE_MM,
    RIGHT_CENTRE_MM,
    TEMPLATE,
    get_modification_times,
    read_data,
)

# As FSL stores its 2 mm template: x runs from right to left.
GRID = Grid((91, 109, 91), build_translation((90, -126, -72)) @ np.diag([-2.0, 2, 2, 1]))
TRACT_ATLAS = "space-MNI152NLin2009cAsym_atlas-HCP842_probseg"


def apply_known_warp(points_mm):
    """It is neither symmetric nor affine."""
    x, y, z = np.moveaxis(points_mm, -1, 0)
    bends = np.stack([3 * np.sin(y / 35), 2.5 * np.sin(x / 30) + 1, 2 * np.sin((x + y + z) / 40)], axis=-1)
    return points_mm * (1.04, 1.02, 1.05) + bends


@pytest.fixture(scope="module")
def warped_template():
    template = read_image(load_mni152_template(resolution=1)).volume
    return Volume(sample_volume(template, apply_known_warp(GRID.get_points_mm())), GRID.affine)


def save_volume(volume, path):
    to_nifti(volume).to_filename(path)
    return path


def read_space_mask(strokes, scan, space):
    return read_image(strokes.get_path(scan, f"space-{space}_desc-anomaly_mask.nii.gz")).volume


def compute_dice(first, second):
    return compute_segmentation_metrics(first, second).dice


def test_known_warp_is_recovered(warped_template):
    points_mm, atlas = GRID.get_points_mm(), load_builtin_atlas()
    points_mm = points_mm[
        sample_volume(atlas.to_volume(atlas.brain), apply_known_warp(points_mm), nearest=True)
    ]
    transform = register_template(read_image(to_nifti(warped_template)).volume)
    by_header, registered = (
        np.linalg.norm(actual - apply_known_warp(points_mm), axis=-1).mean()
        for actual in (points_mm, transform(points_mm))
    )
    print(f"mean error: {by_header:.2f} mm by header, {registered:.2f} mm registered")
    assert by_header > 3 and registered < 0.6


def test_output_template_gets_masks_and_loads(strokes, warped_template):
    template = save_volume(warped_template, strokes.root / "tpl-Bent_T1w.nii.gz")
    sides = np.where(GRID.get_points_mm()[..., 0] < 0, 7, 300).astype(np.int16)
    atlas = save_volume(Volume(sides, GRID.affine), strokes.root / "halves.nii.gz")
    (strokes.root / "halves.tsv").write_text("index\tname\n7\t=Left half\n")
    strokes.summarize("--output-template", template, "--atlas", atlas)

    image = nb.load(strokes.out / strokes.read_table("summary_final").output_template_mask["sub-01"])
    assert image.shape == GRID.shape and np.array_equal(image.affine, GRID.affine)
    symmetric_mask, mask = read_space_mask(strokes, "sub-01", TEMPLATE), image.get_fdata() > 0
    expected = Volume(
        sample_volume(symmetric_mask, apply_known_warp(GRID.get_points_mm())) >= 0.5, GRID.affine
    )
    assert compute_dice(expected.with_data(mask), expected) > 0.94
    assert compute_dice(resample_mask(symmetric_mask, GRID), expected) < 0.9
    assert read_data(strokes.out / "space-Bent_desc-overlap_probseg.nii.gz")[mask].min() >= 0.25
    loads = strokes.read_table("summary_atlas-halves_loads").loc["sub-01"]
    assert loads.left_half == pytest.approx(mask[sides == 7].mean(), rel=1e-4) and loads.region_300 == 0
    columns = json.loads((strokes.out / "summary_atlas-halves_loads.json").read_text())
    assert columns["left_half"]["LongName"] == "=Left half"

    strokes.edit_mask("sub-03", np.zeros_like)
    strokes.summarize()
    updated_loads = strokes.read_table("summary_atlas-halves_loads").left_half
    assert updated_loads["sub-03"] == 0 and updated_loads["sub-01"] == loads.left_half
    strokes.summarize("--reset-settings", "spaces", "atlases")
    assert not list(strokes.out.glob("*halves*")) and not list(strokes.out.rglob("*Bent*"))


def test_standard_spaces_get_masks_and_itk_transforms(strokes):
    assert strokes.run("participant", "--participant-label", "01", "--output-spaces", *STANDARD_SPACES) == 0
    native = sitk.ReadImage(strokes.get_path("sub-01"), sitk.sitkFloat32)
    symmetric_mask = read_space_mask(strokes, "sub-01", TEMPLATE)
    for space in STANDARD_SPACES:
        path = strokes.get_path("sub-01", f"space-{space}_desc-anomaly_mask.nii.gz")
        assert Grid(nb.load(path).shape, nb.load(path).affine).matches(load_standard_grid(space))
        mask = read_image(path).volume
        # The reference is thresholded twice, which costs a few percent.
        by_warp = compute_dice(mask, resample_mask(symmetric_mask, mask.grid, load_warp(space)))
        assert by_warp > max(0.95, compute_dice(mask, resample_mask(symmetric_mask, mask.grid)))
        warped = sitk.ReadImage(path, sitk.sitkFloat32)
        for entities, moving, fixed in (
            (f"T1w_to-{space}", native, warped),
            (f"{space}_to-T1w", warped, native),
        ):
            transform = sitk.ReadTransform(strokes.get_path("sub-01", f"from-{entities}_mode-image_xfm.h5"))
            actual, expected = (
                sitk.GetArrayFromImage(each) >= 0.5
                for each in (sitk.Resample(moving, fixed, transform), fixed)
            )
            assert np.count_nonzero(actual ^ expected) < 0.03 * np.count_nonzero(expected)

    times = get_modification_times(path.parent)
    strokes.summarize("--review", strokes.rate(sub_03=("rejected", None)))
    assert not path.exists() and not list(strokes.out.glob("sub-03/anat/*Asym*"))
    final_masks = strokes.read_table("summary_final")[f"{space}_mask"]
    assert final_masks["sub-01"].endswith("desc-final_mask.nii.gz")
    expected_counts = sum(read_data(strokes.out / name) for name in final_masks)
    assert np.array_equal(
        read_data(strokes.out / f"space-{space}_desc-lesioned_counts.nii.gz"), expected_counts
    )
    assert {each for each in times if each.suffix == ".h5"} == set(path.parent.glob("*.h5"))
    strokes.summarize("--reset-settings", "spaces")
    assert not list(strokes.out.rglob("*Asym*"))


def test_unexamined_brain_has_no_load_and_leaves_denominator(strokes):
    atlas = load_builtin_atlas()
    brain = resample(atlas.to_volume(atlas.brain), atlas.output_grid, nearest=True)
    is_left = (
        atlas.output_grid.to_world(np.outer(range(brain.grid.shape[0]), (1, 0, 0)))[:, 0, None, None] < 0
    )
    path = strokes.out / "sub-04/figures/sub-04_digest.json"
    uncovered = encode_mask(brain.with_data(brain.data & is_left))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"uncovered_mask": uncovered}))
    sides = Volume(np.where(GRID.get_points_mm()[..., 0] < 0, 1, 2).astype(np.uint8), GRID.affine)
    strokes.summarize(
        "--atlas", save_volume(sides, strokes.root / "sides.nii"), "--atlas-space", "MNI152NLin6Asym"
    )

    loads = strokes.read_table("summary_loads")
    assert np.isnan(loads.left_putamen["sub-04"]) and loads.left_putamen["sub-02_ses-1"] == 0
    loads = strokes.read_table("summary_atlas-sides_desc-ml_loads").loc["sub-04"]
    assert np.isnan(loads.region_1) and loads.region_2 > 10
    centres_mm = np.array([LEFT_CENTRE_MM, RIGHT_CENTRE_MM], float)
    for space in (TEMPLATE, "MNI152NLin6Asym"):
        expected = {"lesioned_counts": [2, 2], "examined_counts": [3, 4], "overlap_probseg": [2 / 3, 2 / 4]}
        for ending, values in expected.items():
            volume = read_image(strokes.out / f"space-{space}_desc-{ending}.nii.gz").volume
            assert sample_volume(volume, centres_mm) == pytest.approx(values)
    pixels = np.asarray(Image.open(strokes.out / f"space-{TEMPLATE}_desc-lesioned_counts.png")).astype(int)
    assert np.count_nonzero(np.ptp(pixels[: 9 * len(pixels) // 10], axis=-1) > 40) > 10_000


@pytest.mark.parametrize(
    ("names", "status", "message"),
    [
        (["a_dseg.nii"], 16, "not an atlas"),
        (["space-Talairach_a.nii"], 16, "space Talairach"),
        (["atlas-A_probseg.nii", "atlas-A_res-2_probseg.nii"], 2, "have the name A"),
    ],
)
def test_invalid_atlas_is_refused_before_anything_is_written(strokes, capfd, names, status, message):
    atlas, times = Volume(np.full((4, 4, 4), 0.4, np.float32), np.eye(4)), get_modification_times(strokes.out)
    assert (
        strokes.run("summary", "--atlas", *(save_volume(atlas, strokes.root / name) for name in names))
        == status
    )
    assert message in capfd.readouterr().err and get_modification_times(strokes.out) == times


def run_manual_page(strokes, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/analysis.md").read_text("utf-8")
    monkeypatch.chdir(strokes.root)
    for command in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        assert main([*shlex.split(command)[1:], "--nprocs", "2"]) == 65
    variables = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), variables)
    return variables


@pytest.mark.filterwarnings("error:.*resampl")
def test_manual_page_gives_tract_load_and_symptom_map(strokes, monkeypatch):
    x, y, z = np.moveaxis(GRID.get_points_mm(), -1, 0)
    tracts = [(np.hypot(x - centre_mm, y + 18) < 5) & (z > -30) & (z < 60) for centre_mm in (-26, 26)]
    save_volume(Volume(np.stack(tracts, axis=-1), GRID.affine), strokes.root / f"{TRACT_ATLAS}.nii.gz")
    (strokes.root / f"{TRACT_ATLAS}.txt").write_text("0\tCortico_Spinal_Tract_L\n1\tCortico_Spinal_Tract_R\n")
    variables = run_manual_page(strokes, monkeypatch)
    scans = variables["scans"]
    mask = read_space_mask(strokes, "sub-01", "MNI152NLin2009cAsym")
    tract = resample(Volume(tracts[0], GRID.affine), mask.grid).data
    assert scans.cst_load["sub-01"] == pytest.approx(tract[mask.data > 0].sum() / tract.sum(), rel=1e-3)
    assert scans.cst_load["sub-01"] > 0.1 and scans.cst_load["sub-02"] == 0
    assert scans.cst_section["sub-01"] > 0.9 and variables["correlation"] > 0.7
    # The two participants with a large deficit have left lesions.
    left, right = sample_volume(
        read_image(variables["t_map"]).volume, np.array([LEFT_CENTRE_MM, RIGHT_CENTRE_MM], float)
    )
    assert left > 3 and right < -3
    assert variables["mean_intensity"] < np.percentile(variables["scan"].get_fdata(), 90)


def test_published_atlases_give_expected_loads(strokes, real_data):
    paths = sorted((real_data / "atlases").glob("*.nii.gz"))
    strokes.summarize("--atlas", *paths)
    sections = strokes.read_table("summary_atlas-HCP842_desc-section_loads").loc["sub-01"]
    fractions = strokes.read_table("summary_atlas-HCP842_loads").loc["sub-01"]
    assert sections.cortico_spinal_tract_l > 2 * fractions.cortico_spinal_tract_l > 0
    assert sections.cortico_spinal_tract_r == 0
    # The arterial atlas has the voxel order and spacing of the space's grid, and is cropped from it.
    labels = read_image(paths[1]).volume
    mask = resample(read_space_mask(strokes, "sub-01", "MNI152NLin6Asym"), labels.grid).data > 0
    expected_ml = np.bincount(labels.data[mask].astype(int), minlength=33)[1:] / 1000
    volumes_ml = strokes.read_table("summary_atlas-Arterial_desc-ml_loads").loc["sub-01"]
    assert volumes_ml["anterior_cerebral_artery_left":"lateral_ventricle_right"].tolist() == pytest.approx(
        expected_ml
    )
