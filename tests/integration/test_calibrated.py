from dataclasses import replace

import numpy as np
import pytest

import nsaad_bids
from nsaad_bids.demo.heads import Lesion, generate_synthetic_head
from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.metrics import compute_segmentation_metrics
from nsaad_bids.imaging.nifti import read_image, to_nifti
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.calibrated import method as calibrated
from nsaad_bids.methods.calibrated.detector import Detector
from nsaad_bids.methods.calibrated.segmentation import Segment, label_segments
from nsaad_bids.methods.results import TISSUE_NAMES
from nsaad_bids.model.conformal import compute_score_threshold
from nsaad_bids.normative.masker import get_brain_masker


@pytest.mark.parametrize("seed", [100, 101])
def test_detect_segments_cavity_without_contralateral_finding(model, seed):
    head, truth = generate_synthetic_head(seed, lesion=Lesion((-34, -12, 22), 15))
    result = nsaad_bids.detect(to_nifti(head), model)
    assert [finding.side for finding in result.findings] == ["left"]
    assert compute_segmentation_metrics(read_image(result.mask).volume, truth).dice > 0.9


def test_detect_reports_hemorrhage_as_one_hyperintense_finding(model):
    head, truth = generate_synthetic_head(100, lesion=Lesion((-30, 10, 22), 12, intensity=1.5))
    result = nsaad_bids.detect(to_nifti(head), model)
    assert [(finding.side, finding.intensity) for finding in result.findings] == [("left", "brighter")]
    assert compute_segmentation_metrics(read_image(result.mask).volume, truth).dice > 0.8


def test_fit_keeps_a_control_with_an_outlying_score(model, examples):
    outlier = replace(examples[0], data=np.append(examples[0].data[:-1], np.float32(50)))
    fitted = calibrated.fit([outlier, *examples[1:4]], model.atlas, model.config)
    assert fitted.left_out == () and len(fitted.calibration) == 4
    assert fitted.controls[0].score == max(fitted.calibration)


@pytest.fixture(scope="module")
def patient_head():
    return generate_synthetic_head(100, lesion=Lesion((-34, -12, 22), 15))


@pytest.fixture(scope="module")
def patient_result(patient_head):
    return nsaad_bids.detect(to_nifti(patient_head[0]))


def get_data(image):
    return np.asarray(image.dataobj)


def test_tissue_and_intracranial_mask_agree_with_the_mask(patient_result):
    mask, intracranial = get_data(patient_result.mask) > 0, get_data(patient_result.intracranial_mask) > 0
    np.testing.assert_array_equal(get_data(patient_result.tissue) == TISSUE_NAMES.index("lesion") + 1, mask)
    np.testing.assert_array_equal(get_data(patient_result.tissue) > 0, intracranial)
    assert intracranial[mask].all()


def test_label_segments_skips_repeats_and_stays_inside_the_allowed_mask():
    allowed = Volume(np.arange(12).reshape(12, 1, 1) < 10, np.eye(4))

    def make_segment(score, start, stop):
        mask = np.ones((stop - start, 1, 1), bool)
        return Segment(score, np.s_[start:stop, :1, :1], mask, mask)

    segments = [(0.5, 8, 12), (3, 0, 4), (2, 1, 5), (1.5, 3, 7), (0.9, 10, 12), (0.4, 7, 8)]
    labels, scores = label_segments([make_segment(*segment) for segment in segments], allowed, 1.0, 1)
    assert scores == [3, 1.5, 0.5]
    assert labels.data.ravel().tolist() == [1, 1, 1, 1, 2, 2, 2, 0, 3, 3, 0, 0]


def insert_sphere(vector, masker, centre_mm, radius_mm, level):
    distance = np.linalg.norm(masker.atlas.grid.get_points_mm() - centre_mm, axis=-1)
    return np.where(masker.apply_mask(distance) < radius_mm, np.float32(level), vector)


def test_surface_fat_is_not_detected(model, examples):
    masker = get_brain_masker(model.atlas)
    healthy = examples[0].data
    fatty = np.where(masker.is_deep, healthy, insert_sphere(healthy, masker, (-62, -20, 30), 14, 1.6))
    maps = Detector.from_model(model).compute_anomaly_maps(fatty)
    assert maps.logits["unet"]["hyperintense"].max() > 0
    assert maps.hyperintense.max() < compute_score_threshold(model.calibration, 0.05)


def test_failed_second_pass_keeps_first_result(model, monkeypatch):
    warp_scan, refusals = calibrated.warp_scan, []

    def refuse_masked_registration(scan, atlas, engine, deformation, lesion=None):
        if lesion is not None:
            refusals.append(lesion)
            raise ScanRefused("no brain")
        return warp_scan(scan, atlas, engine, deformation)

    monkeypatch.setattr(calibrated, "warp_scan", refuse_masked_registration)
    head, truth = generate_synthetic_head(100, lesion=Lesion((-34, -12, 22), 20))
    result = nsaad_bids.detect(to_nifti(head), model)
    assert compute_segmentation_metrics(result.detection.mask, truth).detected
    assert len(refusals) == 1
