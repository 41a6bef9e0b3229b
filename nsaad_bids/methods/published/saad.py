"""SAAD (Martins et al. 2019): abnormal asymmetry in the template's space."""

import numpy as np

from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.transforms import sample_voxels
from nsaad_bids.methods.published.asymmetry import attenuate_asymmetry, compute_asymmetry, segment_supervoxels
from nsaad_bids.methods.published.hemispheres import get_cerebrum
from nsaad_bids.methods.published.pairs import build_pair_detection, compute_pair_scores, fit, prepare_control
from nsaad_bids.methods.published.preprocessing import standardize_scan
from nsaad_bids.methods.results import Detection
from nsaad_bids.model.model import Model
from nsaad_bids.preprocessing.scan import AlignedScan, warp_structures

__all__ = ["detect", "fit", "prepare_control"]

SYMMISF_ITERATIONS = 5


def detect(scan: AlignedScan, model: Model) -> Detection:
    patient = standardize_scan(scan, model.atlas, model.config.engine, model.deformation)
    cerebrum = get_cerebrum(model.atlas)
    image, valid_mask = patient.warp_to_template()
    mask = cerebrum.to_volume(cerebrum.right_mask & valid_mask)
    excess = (
        attenuate_asymmetry(compute_asymmetry(image, flip_left_right(image)), model.arrays["normal_levels"])
        * mask.data
    )
    labels = segment_supervoxels(image, flip_left_right(image), excess, mask, SYMMISF_ITERATIONS).data
    scores = compute_pair_scores(excess, labels, labels, model)

    voxels = patient.preprocessed.template_to_scan.inverse.map_grid(patient.image.grid, cerebrum.grid)
    labels_native = sample_voxels(np.maximum(labels, flip_left_right(labels)), voxels, nearest=True)
    excess_native = sample_voxels(np.maximum(excess, flip_left_right(excess)), voxels)
    structures = warp_structures(patient.preprocessed, model.atlas)
    return build_pair_detection(
        patient, structures.with_data(labels_native), scores, excess_native, structures
    )
