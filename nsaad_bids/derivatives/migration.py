"""Complete the results of release 0.1 in place, without changing any mask.

That release stored no automatic mask, kept the candidates only in the digest, and identified no input.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nsaad_bids.derivatives.digest import BRAIN_ENDING, decode_mask
from nsaad_bids.derivatives.edits import read_stored_transform
from nsaad_bids.derivatives.inputs import compute_input_checksum
from nsaad_bids.derivatives.manual_masks import compute_voxel_checksum, read_mask, read_stored_image
from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.derivatives.schema import ScanRecord
from nsaad_bids.derivatives.serializers import AUTOMATIC_MASK, CANDIDATES, TEMPLATE_MASK, Contents
from nsaad_bids.derivatives.writer import write_record
from nsaad_bids.errors import ScanRefused
from nsaad_bids.files import compute_file_sha256, write_file
from nsaad_bids.imaging.nifti import SourceImage
from nsaad_bids.imaging.transforms import sample_volume
from nsaad_bids.imaging.volume import Volume

UNKNOWN_INPUT_CHECKSUM = hashlib.sha256(b"").hexdigest()
# The stored brain is a resampled copy of its input, which gives 1.00. Other heads gave at most 0.43.
MIN_SAME_INPUT_CORRELATION = 0.8
GRADIENT_STEP_MM = 3.0
SAMPLE_COUNT = 20_000


def migrate_results(paths: DerivativePaths, record: ScanRecord) -> ScanRecord:
    """Hold the subject's lock. Raises `ScanRefused` if the label image is unreadable."""
    labels = read_stored_image(paths.labels)
    # The label image, because the mask file may hold an edit that no run has seen yet.
    mask = labels.volume.with_data(labels.volume.data > 0)
    contents: Contents = {}
    if not record.edited:
        contents |= AUTOMATIC_MASK.serialize(paths, record.template, labels.to_source_grid(mask))
        record = replace(record, automatic_volume_ml=record.volume_ml, added_ml=0.0)
    record = replace(record, outlines_checksum="", template_mask_checksum="", qc_warnings=record.warnings)
    with suppress(OSError, ValueError, KeyError, ScanRefused):
        digest = json.loads(paths.digest.read_bytes())
        contents |= _serialize_candidates(paths, labels, digest)
        # The ratings of that release refer to the digest's checksum.
        outlines_checksum = compute_file_sha256(paths.digest)
        record = replace(record, outlines_checksum=outlines_checksum, qc_warnings=tuple(digest["doubts"]))
        template_mask = TEMPLATE_MASK.get_path(paths, record.template)
        if np.array_equal(
            np.flatnonzero(read_mask(template_mask).data), decode_mask(digest["template_mask"])[1]
        ):
            record = replace(record, template_mask_checksum=compute_file_sha256(template_mask))
    for path, content in contents.items():
        write_file(path, content)
    files = {*record.files, *map(paths.get_relative_name, contents)} - {paths.page.name}
    record = replace(record, mask_voxel_checksum=compute_voxel_checksum(mask), files=tuple(sorted(files)))
    return write_record(paths, record)


def _serialize_candidates(paths: DerivativePaths, reference: SourceImage, digest: dict[str, Any]) -> Contents:
    labels = reference.volume.with_data(np.zeros(reference.volume.grid.shape, np.uint16))
    rows = []
    for candidate in (finding for finding in digest["findings"] if finding["candidate"]):
        label = candidate["label"]
        box, indices = decode_mask(digest["outlines"][str(label)])
        corner = np.rint(labels.grid.to_voxels(box.affine[:3, 3])).astype(int)
        labels.data[tuple(corner[:, None] + np.unravel_index(indices, box.shape))] = label
        rows.append(
            candidate | {"index": label, "name": f"candidate {label}", "regions": candidate["region"]}
        )
    return CANDIDATES.serialize(paths, "", reference.to_source_grid(labels), rows) if rows else {}


def identify_input(paths: DerivativePaths, record: ScanRecord, file_checksum: str) -> ScanRecord:
    """Bind the record to the present input if its results were computed from it. Hold the subject's lock."""
    scan = read_stored_image(paths.scan.path).volume
    if compute_input_correlation(paths, record, scan) >= MIN_SAME_INPUT_CORRELATION:
        record = replace(
            record, input_checksum=compute_input_checksum(scan), input_file_checksum=file_checksum
        )
    else:
        record = replace(record, input_checksum=UNKNOWN_INPUT_CHECKSUM, input_file_checksum="unknown")
    return write_record(paths, record)


def compute_input_correlation(paths: DerivativePaths, record: ScanRecord, scan: Volume) -> float:
    """Correlate the intensity gradient of the stored template-space brain with that of the warped scan.

    Only the sign of the scan's gradient is used, so that neither a bias field nor outlying voxels matter.
    """
    brain = read_stored_image(paths.get_template_path(record.template, BRAIN_ENDING)).volume
    indices = np.argwhere(brain.data > 0)
    points_mm = brain.grid.to_world(indices[:: len(indices) // SAMPLE_COUNT + 1])
    point_pairs_mm = np.stack([points_mm, points_mm + np.array([GRADIENT_STEP_MM, 0, 0])])
    stored = sample_volume(brain, point_pairs_mm)
    present = sample_volume(scan, read_stored_transform(paths, record)(point_pairs_mm))
    stored_gradient = (stored[1] - stored[0]) * (stored[1] > 0)
    present_sign = np.sign(np.nan_to_num(present[1] - present[0]))
    return float((stored_gradient * present_sign).sum() / max(np.abs(stored_gradient).sum(), 1))
