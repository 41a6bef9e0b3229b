import nibabel as nb
import numpy as np

import nsaad_bids
from nsaad_bids.demo.heads import Lesion, generate_synthetic_head
from nsaad_bids.imaging.nifti import to_nifti


def test_detect_gives_no_p_value_for_a_control_and_accepts_mgz(tmp_path):
    controls = [to_nifti(generate_synthetic_head(seed)[0]) for seed in range(3)]
    model = nsaad_bids.train(controls, false_alarm_rate=0.25)
    result = nsaad_bids.detect(controls[0], model)
    assert result.score > 0 and result.p_value is None
    assert {finding.p_value for finding in (*result.findings, *result.detection.candidates)} <= {None}

    head, truth = generate_synthetic_head(100, lesion=Lesion((-34, -12, 22), 15))
    nb.save(nb.MGHImage(head.data, head.affine), tmp_path / "orig.mgz")
    result = nsaad_bids.detect(tmp_path / "orig.mgz", model)
    assert result.p_value == 0.25
    assert np.asarray(result.mask.dataobj)[truth.data].mean() > 0.8
