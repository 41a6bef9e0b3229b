"""Every way of saving a scan gives the clean scan's findings, or a refusal that names the cause."""

from dataclasses import dataclass

import nibabel as nb
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nsaad_bids
from nsaad_bids.demo.heads import Lesion, generate_synthetic_head
from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.filters import dilate_mask
from nsaad_bids.imaging.metrics import compute_segmentation_metrics
from nsaad_bids.imaging.nifti import read_image, to_nifti
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Volume, build_translation
from tests.fixtures import scan_variants as variants
from tests.fixtures.scan_variants import NEW_VOXELS, SAME_VOXELS, copy_voxels, rebuild_image


@dataclass
class Clean:
    image: nb.Nifti1Image
    model: object
    healthy: nb.Nifti1Image

    def __post_init__(self):
        self.result = nsaad_bids.detect(self.image, self.model)
        self.mask = read_image(self.result.mask).volume
        assert self.result.findings[0].side == "left"

    def dice(self, result, motion=None):
        affine = self.mask.affine if motion is None else motion @ self.mask.affine
        return compute_segmentation_metrics(
            read_image(result.mask).volume, Volume(self.mask.data, affine)
        ).dice

    @property
    def white(self):
        preprocessed = self.result.detection.preprocessed
        box = resample(read_image(self.image).volume, preprocessed.native.grid).data
        return float(np.median(box[np.abs(preprocessed.native.data - 1) < 0.02]))


@pytest.fixture(scope="module")
def synthetic(model):
    patient = generate_synthetic_head(200, lesion=Lesion((-38, -12, 24), 22))[0]
    return Clean(to_nifti(patient), model, to_nifti(generate_synthetic_head(102)[0]))


@pytest.fixture(scope="module")
def real(real_data):
    patient = read_image(real_data / "stroke/sub-M2051/anat/sub-M2051_T1w.nii.gz").volume
    healthy = read_image(real_data / "healthy-1mm/sub-ds2790n0001/anat/sub-ds2790n0001_T1w.nii.gz").volume
    return Clean(to_nifti(patient), None, to_nifti(healthy))


@pytest.fixture(params=["synthetic", "real"])
def clean(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", [*SAME_VOXELS, *NEW_VOXELS])
def test_a_variant_gives_the_same_findings_on_its_own_grid(clean, name, tmp_path):
    made = (SAME_VOXELS | NEW_VOXELS)[name](clean.image)
    image, motion = made if isinstance(made, tuple) else (made, None)
    nb.save(image, tmp_path / "scan.nii")
    result = nsaad_bids.detect(tmp_path / "scan.nii", clean.model)

    assert clean.dice(result, motion) >= (0.95 if name in SAME_VOXELS else 0.85)
    assert result.findings[0].side == ("right" if name == "mirror_left_right" else "left")
    saved, mask = nb.load(tmp_path / "scan.nii"), type(result.mask).from_bytes(result.mask.to_bytes())
    assert mask.shape == saved.shape
    for form in ("get_sform", "get_qform"):
        np.testing.assert_equal(getattr(mask, form)(coded=True), getattr(saved, form)(coded=True))


def test_half_millimetre_voxels(clean):
    box = clean.result.detection.preprocessed.native.grid
    image = variants.resample_to_spacing(to_nifti(resample(read_image(clean.image).volume, box)), 0.5)
    assert clean.dice(nsaad_bids.detect(image, clean.model)) >= 0.85


def test_a_stripped_patient_against_whole_head_controls(clean):
    brain = read_image(clean.result.parts).volume.data > 0
    stripped = rebuild_image(clean.image, copy_voxels(clean.image) * dilate_mask(brain, 1))
    result = nsaad_bids.detect(stripped, clean.model)
    assert result.quality.stripped and not clean.result.quality.stripped
    assert clean.dice(result) >= 0.85


def test_a_scan_in_a_standard_space(clean):
    placing = clean.result.detection.preprocessed.template_to_scan.affine
    grid = clean.result.model.atlas.output_grid
    scan = read_image(clean.image).volume
    standard = resample(Volume(scan.data, np.linalg.inv(placing) @ scan.affine), grid)
    assert clean.dice(nsaad_bids.detect(to_nifti(standard), clean.model), np.linalg.inv(placing)) >= 0.85


def test_strong_shading_makes_no_finding_on_a_healthy_scan(clean):
    assert nsaad_bids.detect(variants.add_lateral_bias(clean.healthy), clean.model).findings == ()


# Each example is a whole detection, too slow to shrink.
@settings(max_examples=8, phases=[Phase.generate])
@given(
    order=st.permutations(range(3)),
    flips=st.tuples(*[st.sampled_from((1, -1))] * 3),
    spacing_mm=st.tuples(*[st.floats(1.2, 2.5)] * 3),
    origin_mm=st.tuples(*[st.floats(-500, 500)] * 3),
)
def test_any_voxel_order_size_and_origin_gives_the_same_lesion(
    synthetic, order, flips, spacing_mm, origin_mm
):
    scan = read_image(synthetic.image).volume
    regridded = to_nifti(resample(scan, scan.grid.with_spacing(np.array(spacing_mm))))
    image, motion = variants.move_affine(regridded, build_translation(origin_mm))
    result = nsaad_bids.detect(image.as_reoriented(np.column_stack([order, flips])), synthetic.model)
    assert result.findings[0].side == "left"
    assert synthetic.dice(result, motion) >= 0.85


def brain_planes(clean, axis):
    return np.flatnonzero(np.moveaxis(read_image(clean.result.parts).volume.data, axis, 0).any(axis=(1, 2)))


@pytest.mark.parametrize("blanked", [False, True])
def test_a_missing_edge_and_its_mirror_are_left_out(clean, blanked):
    planes = brain_planes(clean, 0)
    end = planes[-len(planes) // 8]
    data = copy_voxels(clean.image)
    data[end:] = 0
    result = nsaad_bids.detect(rebuild_image(clean.image, data if blanked else data[:end]), clean.model)
    assert 0.8 < result.quality.coverage < 0.97
    assert "left out" in " ".join(result.quality.warnings)
    assert {finding.side for finding in result.findings} == {"left"}


@pytest.mark.parametrize("blanked", [False, True])
def test_a_slab_is_refused(clean, blanked):
    planes = brain_planes(clean, 2)
    low, high = planes[len(planes) * 2 // 5], planes[len(planes) * 3 // 4]
    data = np.zeros_like(copy_voxels(clean.image))
    data[..., low:high] = copy_voxels(clean.image)[..., low:high]
    with pytest.raises(ScanRefused, match="slab"):
        nsaad_bids.detect(
            rebuild_image(clean.image, data) if blanked else clean.image.slicer[..., low:high], clean.model
        )


CONTRASTS = {
    "T2": (0, 1, 0.55, 0.4, 0.6),
    "FLAIR": (0, 0.1, 0.9, 0.7, 0.8),
    "CT": (-1, 0.008, 0.04, 0.03, 0.9),
}


@pytest.mark.parametrize("contrast", CONTRASTS)
def test_another_contrast_is_refused(clean, contrast):
    with pytest.raises(ScanRefused, match="T1-weighted"):
        nsaad_bids.detect(
            variants.simulate_contrast(clean.image, clean.white, CONTRASTS[contrast]), clean.model
        )


@pytest.mark.parametrize("thing", ["noise", "ball", "scrambled"])
def test_what_is_not_a_head_is_refused(clean, thing):
    rng, shape = np.random.default_rng(0), clean.image.shape
    if thing == "scrambled":
        data = np.roll(copy_voxels(clean.image), np.array(shape) // 2, axis=(0, 1, 2))
    else:
        radius = np.linalg.norm(np.indices(shape).T / shape - 0.5, axis=-1).T
        data = rng.uniform(0, 1, shape) + (thing == "ball") * 10 * (radius < 0.35)
    with pytest.raises(ScanRefused):
        nsaad_bids.detect(rebuild_image(clean.image, data.astype(np.float32)), clean.model)
