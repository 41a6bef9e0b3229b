"""The default method on real scans."""

import numpy as np
import pytest
from scipy import ndimage

import nsaad_bids
from benchmarks.datasets import list_scans
from nsaad_bids.imaging.metrics import compute_segmentation_metrics
from nsaad_bids.imaging.nifti import read_image, to_nifti


def list_strokes(real_data):
    truths = sorted(real_data.glob("stroke/derivatives/lesions/sub-*/anat/*_mask.nii.gz"))
    return {next(real_data.glob(f"stroke/{truth.parts[-3]}/anat/*_T1w.nii.gz")): truth for truth in truths}


def score_result(result, truth):
    return compute_segmentation_metrics(read_image(result.mask).volume, read_image(truth).volume)


def test_every_stroke_is_detected_on_the_left(real_data):
    results = {truth: nsaad_bids.detect(scan) for scan, truth in list_strokes(real_data).items()}
    scores = [score_result(result, truth) for truth, result in results.items()]
    assert [score.detected for score in scores] == [True] * 6
    assert {result.findings[0].side for result in results.values()} == {"left"}
    assert np.mean([score.dice for score in scores]) >= 0.7


def test_healthy_scans_from_other_scanners_rarely_have_findings(real_data):
    flagged = [bool(nsaad_bids.detect(scan).findings) for scan in list_scans(real_data / "healthy-1mm")]
    assert len(flagged) == 13 and sum(flagged) <= 2


def test_training_excludes_stroke_patients(real_data):
    controls, patients = list_scans(real_data / "ixi-train")[:40], list(list_strokes(real_data))[:2]
    mixed = nsaad_bids.train([*controls, *patients])
    assert {control.name.split(": ")[1] for control in mixed.left_out} == {
        patient.name for patient in patients
    }
    assert all("lesioned" in control.reason for control in mixed.left_out)
    assert len(mixed.calibration) == len(controls)


def test_stripped_controls_detect_lesion_in_whole_head(real_data):
    stripped = [scan for scan in list_scans(real_data / "healthy-1mm") if scan.name.startswith("sub-ds2748")]
    model = nsaad_bids.train(stripped, false_alarm_rate=1 / (len(stripped) + 1))
    scan, truth = next(pair for pair in list_strokes(real_data).items() if "M2051" in pair[0].name)
    result = nsaad_bids.detect(scan, model)
    assert not result.quality.stripped and result.findings[0].side == "left"
    assert score_result(result, truth).dice >= 0.62


@pytest.mark.parametrize("margin_voxels", [0, 3, 4])
def test_tight_or_loose_skull_stripping_causes_no_finding(real_data, margin_voxels):
    for path in list_scans(real_data / "ixi-test")[0:5:2]:
        scan = read_image(path).volume
        labels = read_image(next(real_data.glob(f"ixi-test/derivatives/labels/{path.parts[-3]}/anat/*.gz")))
        brain = ndimage.binary_fill_holes(ndimage.binary_closing(labels.volume.data > 0, iterations=2))
        kept = ndimage.distance_transform_edt(~brain) <= margin_voxels
        assert nsaad_bids.detect(to_nifti(scan.with_data(scan.data * kept))).findings == ()
