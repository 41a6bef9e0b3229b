from dataclasses import replace

import numpy as np
import pytest

import nsaad_bids
from nsaad_bids.demo.heads import Lesion, generate_synthetic_head
from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.metrics import compute_segmentation_metrics
from nsaad_bids.imaging.nifti import read_image, to_nifti
from nsaad_bids.imaging.transforms import resample, resample_mask, sample_volume
from nsaad_bids.imaging.volume import Grid, Volume
from nsaad_bids.methods.published import midsagittal_plane, pairs
from nsaad_bids.methods.published.hemispheres import get_cerebrum
from nsaad_bids.methods.published.preprocessing import standardize_scan
from nsaad_bids.methods.registry import load_method
from nsaad_bids.methods.training import TrainingSample
from nsaad_bids.model.config import ModelConfig
from nsaad_bids.model.manifest import Control
from nsaad_bids.model.serialization import load_model, save_model
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.preprocessing.pipeline import align_scan
from tests.fixtures.scan_variants import NEW_VOXELS, SAME_VOXELS, get_99th_percentile, simulate_contrast

LESION = Lesion((-28, -8, 32), 11)
NSAAD = ModelConfig("nsaad", "affine", false_alarm_rate=None)
AUTOENCODER = ModelConfig("autoencoder", "affine", false_alarm_rate=None, percentile=90)


def align(scan):
    return align_scan(scan, load_builtin_atlas(), NSAAD.engine)


def prepare_samples(method, config, count):
    scans = (align(generate_synthetic_head(seed)[0]) for seed in range(count))
    return [
        TrainingSample(
            Control(f"sub-{n}", str(n), str(n)), method.prepare_control(scan, load_builtin_atlas(), config)
        )
        for n, scan in enumerate(scans)
    ]


@pytest.fixture(scope="module")
def controls():
    return prepare_samples(pairs, NSAAD, 6)


@pytest.fixture(scope="module")
def pair_model(controls, tmp_path_factory):
    directory = tmp_path_factory.mktemp("published") / "model"
    save_model(pairs.fit(controls, load_builtin_atlas(), NSAAD), directory)
    return load_model(directory)


@pytest.fixture(scope="module")
def autoencoder_samples():
    pytest.importorskip("jax")
    with pytest.MonkeyPatch.context() as monkeypatch:
        # Slices of half the size cost a quarter.
        monkeypatch.setattr(load_method("autoencoder"), "SLICE_PIXELS", 128)
        yield prepare_samples(load_method("autoencoder"), AUTOENCODER, 1)


def fit_autoencoder(samples, step_count):
    method = load_method("autoencoder")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(method, "TRAINING_STEPS", step_count)
        return method.fit(samples, load_builtin_atlas(), AUTOENCODER)


@pytest.fixture(scope="module")
def autoencoder_model(autoencoder_samples):
    return fit_autoencoder(autoencoder_samples, 250)


def compute_sensitivity(detection, truth):
    return detection.mask.data[resample_mask(truth, detection.mask.grid).data].mean()


def resample_sheared(scan):
    shear = np.array([[0.8, 0.06, 0.05, -4], [-0.05, 0.8, 0, 3], [0, 0, 1.4, 0], [0, 0, 0, 1]])
    return resample(scan, Grid((116, 140, 66), scan.affine @ shear))


@pytest.mark.parametrize(
    ("method", "registration", "variant", "lesion"),
    [
        ("nsaad", "affine", resample_sheared, LESION),
        ("nsaad", "deformable", None, replace(LESION, centre_mm=(28, -8, 32))),
        ("saad", "affine", resample_sheared, LESION),
    ],
)
def test_first_finding_contains_lesion_and_its_mirror_image(
    pair_model, method, registration, variant, lesion
):
    scan, truth = generate_synthetic_head(100, lesion=lesion)
    model = replace(pair_model, config=replace(NSAAD, method=method, registration=registration))
    detection = load_method(method).detect(align(variant(scan) if variant else scan), model)

    assert compute_sensitivity(detection, truth) > 0.6
    assert detection.volume_ml < 0.1 * detection.brain_ml
    lesion_point, mirror_point = detection.preprocessed.template_to_scan(
        np.array([[1, 1, 1], [-1, 1, 1]]) * lesion.centre_mm
    )
    assert sample_volume(detection.labels, np.array([lesion_point, mirror_point]), nearest=True).tolist() == [
        1,
        1,
    ]
    assert (
        len(set(sample_volume(detection.pair_labels, np.array([lesion_point, mirror_point]), nearest=True)))
        == 1
    )
    assert sample_volume(detection.structures, lesion_point[None], nearest=True) == (
        2 if lesion.centre_mm[0] < 0 else 1
    )

    assert {finding.side for finding in detection.findings} == {"both"}
    abnormal = [pair.label for pair in detection.pairs if pair.abnormal]
    np.testing.assert_array_equal(detection.mask.data, np.isin(detection.pair_labels.data, abnormal))
    scores = [finding.score for finding in detection.findings]
    assert scores == sorted(scores, reverse=True)
    assert len(scores) == len(abnormal)
    assert len(detection.candidates) == pairs.CANDIDATE_COUNT


VARIANTS = SAME_VOXELS | NEW_VOXELS


# Any change of a scan changes its supervoxels, so the masks are not compared with the original scan's.
@pytest.mark.parametrize("name", VARIANTS)
def test_every_method_detects_lesion_in_every_variant(pair_model, autoencoder_model, monkeypatch, name):
    scan, truth = generate_synthetic_head(100, lesion=LESION)
    variant = VARIANTS[name](to_nifti(scan))
    image, motion = variant if isinstance(variant, tuple) else (variant, np.eye(4))
    truth = Volume(truth.data, motion @ truth.affine)
    # The three methods call this with the same arguments, so it runs once.
    aligned = align(read_image(image).volume)
    monkeypatch.setattr("nsaad_bids.methods.detection.align_scan", lambda *_: aligned)
    standardized = standardize_scan(aligned, pair_model.atlas, NSAAD.engine, None)
    # Refinement steps do not depend on how a scan was stored, and other tests cover them.
    monkeypatch.setattr(midsagittal_plane, "SEARCH_LEVELS", midsagittal_plane.SEARCH_LEVELS[:2])
    for method in ("nsaad", "saad"):
        monkeypatch.setattr(load_method(method), "SYMMISF_ITERATIONS", 1)
    saad_model = replace(pair_model, config=replace(NSAAD, method="saad"))
    for model, max_fraction in ((pair_model, 0.1), (saad_model, 0.1), (autoencoder_model, 0.2)):
        monkeypatch.setattr(load_method(model.config.method), "standardize_scan", lambda *_: standardized)
        result = nsaad_bids.detect(image, model)
        assert result.mask.shape == image.shape
        assert compute_segmentation_metrics(read_image(result.mask).volume, truth).detected, (
            model.config.method
        )
        assert result.volume_ml < max_fraction * result.detection.brain_ml, model.config.method


@pytest.mark.parametrize("method", ["nsaad", "saad", "autoencoder"])
def test_slab_and_wrong_contrast_are_refused(pair_model, method):
    if method == "autoencoder":
        pytest.importorskip("jax")
    head = to_nifti(generate_synthetic_head(100)[0])
    middle = head.shape[2] // 2
    like_t2 = simulate_contrast(head, 0.8 * get_99th_percentile(head), (0, 1, 0.55, 0.4, 0.6))
    for image, cause in ((head.slicer[..., middle - 10 : middle + 10], "slab"), (like_t2, "T1-weighted")):
        with pytest.raises(ScanRefused, match=cause):
            load_method(method).detect(align(read_image(image).volume), pair_model)


def test_control_map_is_invariant_to_mirroring(controls):
    scan, _ = generate_synthetic_head(0)
    actual = pairs.prepare_control(align(scan.with_data(scan.data[::-1].copy())), load_builtin_atlas(), NSAAD)
    same, other = (np.corrcoef(actual, control.data)[0, 1] for control in controls[:2])
    assert same > 0.9 > other


@pytest.mark.parametrize(("method", "dependency"), [("nsaad", "sklearn"), ("autoencoder", "jax")])
def test_control_with_gross_lesion_is_refused(method, dependency):
    pytest.importorskip(dependency)
    scan, _ = generate_synthetic_head(0, lesion=replace(LESION, radius_mm=22))
    with pytest.raises(ScanRefused, match="lesioned"):
        load_method(method).prepare_control(align(scan), load_builtin_atlas(), NSAAD)


def test_healthy_control_with_poor_affine_fit_is_accepted(real_data, controls):
    scan = read_image(real_data / "ixi-train/sub-IXI448/anat/sub-IXI448_T1w.nii.gz").volume
    assert pairs.prepare_control(align(scan), load_builtin_atlas(), NSAAD).shape == controls[0].data.shape


def test_missing_control_voxels_are_imputed_by_the_mean(controls):
    truncated = controls[0].data.copy()
    truncated[:1000] = pairs.MISSING_BIN
    model = pairs.fit([replace(controls[0], data=truncated), *controls[1:3]], load_builtin_atlas(), NSAAD)
    others = np.mean([control.data[:1000] for control in controls[1:3]], axis=0)
    np.testing.assert_array_equal(model.arrays["control_asymmetry"][0, :1000], np.rint(others))
    normal = model.arrays["normal_levels"][get_cerebrum(load_builtin_atlas()).right_mask]
    np.testing.assert_array_equal(normal[:1000], 32 * others + 16)


def test_supervoxel_outside_template_is_not_abnormal(pair_model):
    labels_template = get_cerebrum(pair_model.atlas).right_mask.astype(np.uint16)
    scores = pairs.compute_pair_scores(np.array([3000, 3000]), np.array([1, 2]), labels_template, pair_model)
    assert scores[0] > 0 == scores[1]


def test_autoencoder_learns_and_flags_the_percentile_of_a_control(autoencoder_samples, autoencoder_model):
    method, model = load_method("autoencoder"), autoencoder_model
    untrained = fit_autoencoder(autoencoder_samples, 0)
    assert model.arrays["threshold"] < 0.5 * untrained.arrays["threshold"]

    detection = method.detect(align(generate_synthetic_head(0)[0]), model)
    assert detection.mask.data.sum() / np.count_nonzero(detection.anomaly_map.data) == pytest.approx(
        0.1, abs=0.015
    )
    np.testing.assert_array_equal(detection.mask.data, detection.anomaly_map.data > model.arrays["threshold"])
    assert 1 < len(detection.findings) <= method.MAX_FINDINGS
    first = detection.anomaly_map.data[detection.labels.data == 1].sum() * detection.mask.grid.voxel_ml
    assert first == pytest.approx(max(finding.score for finding in detection.findings), rel=1e-3)
