"""N-SAAD (Martins, Telea and Falcão 2019): abnormal asymmetry in native space."""

import numpy as np

from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.published.asymmetry import (
    attenuate_asymmetry,
    compute_asymmetry,
    match_hemisphere_histograms,
    segment_supervoxels,
)
from nsaad_bids.methods.published.hemispheres import LEFT, RIGHT, Hemisphere, get_cerebrum
from nsaad_bids.methods.published.intensity import match_histogram, quantize_intensities
from nsaad_bids.methods.published.pairs import build_pair_detection, compute_pair_scores, fit, prepare_control
from nsaad_bids.methods.published.preprocessing import standardize_scan
from nsaad_bids.methods.published.sosm import segment_structures
from nsaad_bids.methods.results import Detection
from nsaad_bids.model.model import Model
from nsaad_bids.preprocessing.scan import AlignedScan

__all__ = ["detect", "fit", "prepare_control"]

SYMMISF_ITERATIONS = 10


def detect(scan: AlignedScan, model: Model) -> Detection:
    engine, deformation = model.config.engine, model.deformation
    patient = standardize_scan(scan, model.atlas, engine, deformation)
    native, cerebrum = patient.image, get_cerebrum(model.atlas)
    template_to_scan = patient.preprocessed.template_to_scan

    # Segment the hemispheres, and match their histogram to the template's.
    structures = segment_structures(native, template_to_scan, model.atlas)
    valid_structures = structures.data * patient.resample_valid_mask(native.grid, template_to_scan.inverse)
    cerebrum_mask = (valid_structures == RIGHT) | (valid_structures == LEFT)
    image = native.with_data(match_histogram(native.data, cerebrum_mask, cerebrum.template_intensities))

    # Mirror the left one, register each to the other, and match their histograms.
    right = Hemisphere.from_mask(image, valid_structures == RIGHT)
    left = Hemisphere.from_mask(image, valid_structures == LEFT).reflect(patient.find_plane())
    right_to_left = right.register_to(left, engine, deformation)
    left_to_right = left.register_to(right, engine, deformation)
    right_image, right_mask = right.image.data, right.mask.data
    left_image = quantize_intensities(resample(left.image, right.grid, right_to_left).data)
    left_image = match_hemisphere_histograms(left_image, right_image, right_mask)

    # Subtract the normal asymmetry, and partition the hemisphere into supervoxels.
    normal_asymmetry = resample(
        cerebrum.to_volume(model.arrays["normal_levels"]), right.grid, template_to_scan.inverse
    )
    excess = (
        attenuate_asymmetry(
            compute_asymmetry(right_image, left_image), quantize_intensities(normal_asymmetry.data)
        )
        * right_mask
    )
    labels = segment_supervoxels(right_image, left_image, excess, right.mask, SYMMISF_ITERATIONS)

    # Classify each supervoxel against the controls, in its corresponding template region.
    labels_template = resample(labels, cerebrum.grid, template_to_scan, nearest=True)
    scores = compute_pair_scores(excess, labels.data, labels_template.data, model)

    def copy_to_both_hemispheres(right_volume: Volume) -> np.ndarray:
        output = np.zeros(native.grid.shape, right_volume.data.dtype)
        output[right.box] = right_volume.data
        output[left.box] += (
            resample(right_volume, left.grid, left_to_right, nearest=True).data * left.mask.data
        )
        return output

    pair_labels = native.with_data(copy_to_both_hemispheres(labels))
    return build_pair_detection(
        patient, pair_labels, scores, copy_to_both_hemispheres(labels.with_data(excess)), structures
    )
