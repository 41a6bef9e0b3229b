"""Bring a scan's results in line with an edited mask, through the stored transform.

This needs neither the input nor the model. The next participant run registers the scan again.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy import ndimage

from nsaad_bids.derivatives.digest import BRAIN_ENDING, rebuild_digest, serialize_digest
from nsaad_bids.derivatives.manual_masks import (
    compute_voxel_checksum,
    measure_edit,
    read_manual_mask,
    read_mask,
    read_stored_image,
)
from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.derivatives.schema import EDITED_IN_PLACE, ScanRecord
from nsaad_bids.derivatives.serializers import IMAGE_OUTPUTS, LABELS, TEMPLATE_MASK
from nsaad_bids.derivatives.superseded import keep_accepted_masks, keep_mask
from nsaad_bids.derivatives.volumes import measure_stored_volumes
from nsaad_bids.derivatives.writer import compute_content_checksums, write_record
from nsaad_bids.errors import ScanRefused
from nsaad_bids.files import compute_file_sha256, write_file
from nsaad_bids.imaging.itk import read_transform
from nsaad_bids.imaging.laterality import get_laterality
from nsaad_bids.imaging.metrics import compute_volume_ml
from nsaad_bids.imaging.nifti import MNI152, to_nifti
from nsaad_bids.imaging.transforms import Transform
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.detection import label_components
from nsaad_bids.methods.finding_table import build_finding_row
from nsaad_bids.methods.results import MAX_SAMPLE_POINTS, Finding, get_region_names
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.preprocessing.spaces import warp_mask_to_template


def read_stored_transform(paths: DerivativePaths, record: ScanRecord) -> Transform:
    """Return the map from template points to scan points. Raises `ScanRefused` if the file is unusable."""
    path = paths.get_transform_path("T1w", record.template)
    try:
        return read_transform(path)
    except RuntimeError as error:
        raise ScanRefused(f"{path.name} is missing or damaged. Delete it, and run participant") from error


def apply_edit(paths: DerivativePaths, record: ScanRecord, editor: str | None = None) -> ScanRecord:
    """Rebuild the labels, the table, the template-space mask and the record from the mask file.

    Hold the subject's lock. Raises `ScanRefused`, before any change, if the file is no mask of this scan.
    """
    mask_checksum = compute_file_sha256(paths.mask)
    reference = read_stored_image(paths.labels)
    mask = read_manual_mask(paths.mask, reference)
    template_to_scan = read_stored_transform(paths, record)
    automatic_mask = read_mask(paths.automatic_mask) if paths.automatic_mask.exists() else None
    volumes_ml = measure_stored_volumes(paths, mask, template_to_scan)
    labels = label_components(mask)
    rows = [build_finding_row(finding) for finding in _describe_components(labels, template_to_scan)]
    template_mask = _warp_mask(paths, record, mask, template_to_scan)
    contents = LABELS.serialize(paths, record.template, reference.to_source_grid(labels), rows)
    contents |= TEMPLATE_MASK.serialize(paths, record.template, to_nifti(template_mask, MNI152))
    outlines_checksum, template_mask_checksum = compute_content_checksums(paths, record.template, contents)

    keep_accepted_masks(paths, record, None)
    # Without checksums, a run that is killed from here on applies the mask again, whatever it then holds.
    write_record(
        paths, replace(record, mask_checksum="", mask_voxel_checksum="", template_mask_checksum=None)
    )
    stale_paths = [paths.figures]
    for output in IMAGE_OUTPUTS:
        stale_paths += output.get_all_paths(paths, record.template) if output.is_invalidated_by_edit else []
    for path in stale_paths:
        path.unlink(missing_ok=True)
    for path, content in contents.items():
        write_file(path, content)

    is_reverted = automatic_mask is not None and np.array_equal(mask.data, automatic_mask.data)
    automatic_volume_ml, added_ml = measure_edit(mask, automatic_mask)
    record = replace(
        record,
        edited=None if is_reverted else EDITED_IN_PLACE,
        edited_by=None if is_reverted else editor,
        finding_count=len(rows),
        volume_ml=round(compute_volume_ml(mask), 3),
        automatic_volume_ml=automatic_volume_ml,
        added_ml=added_ml,
        volumes_ml=volumes_ml,
        score=None,
        p_value=None,
        qc_warnings=record.warnings,
        mask_checksum=mask_checksum,
        mask_voxel_checksum=compute_voxel_checksum(mask),
        template_mask_checksum=template_mask_checksum,
        outlines_checksum=outlines_checksum,
        files=tuple(name for name in record.files if paths.output_directory / name not in stale_paths),
        fingerprint="",
    )
    write_file(paths.digest, serialize_digest(rebuild_digest(paths, record)))
    return write_record(paths, record)


def restore_template_mask(paths: DerivativePaths, record: ScanRecord) -> ScanRecord:
    """Rebuild a template-space mask that is deleted or edited, and keep the edit. Hold the subject's lock."""
    path = TEMPLATE_MASK.get_path(paths, record.template)
    native_mask = read_mask(paths.labels)
    template_mask = _warp_mask(paths, record, native_mask, read_stored_transform(paths, record))
    is_unchanged = not path.exists()
    with suppress(ScanRefused):
        is_unchanged = np.array_equal(read_mask(path).data, template_mask.data)
    if not is_unchanged:
        keep_mask(paths, record, path.read_bytes(), "template")
    contents = TEMPLATE_MASK.serialize(paths, record.template, to_nifti(template_mask, MNI152))
    for output_path, content in contents.items():
        write_file(output_path, content)
    return write_record(paths, replace(record, template_mask_checksum=compute_file_sha256(path)))


def _warp_mask(
    paths: DerivativePaths, record: ScanRecord, mask: Volume, template_to_scan: Transform
) -> Volume:
    grid = read_stored_image(paths.get_template_path(record.template, BRAIN_ENDING)).volume.grid
    return warp_mask_to_template(mask, grid, template_to_scan)


def _describe_components(labels: Volume, template_to_scan: Transform) -> list[Finding]:
    """The intensity is unknown without the input, and the regions are those of the built-in atlas."""
    findings = []
    for label, indices in sorted(ndimage.value_indices(labels.data, ignore_value=0).items()):
        points_mm = labels.grid.to_world(np.column_stack(indices))
        template_points_mm = template_to_scan.inverse(points_mm[:: len(points_mm) // MAX_SAMPLE_POINTS + 1])
        findings.append(
            Finding(
                label=int(label),
                side=get_laterality(template_points_mm),
                volume_ml=len(points_mm) * labels.grid.voxel_ml,
                centre_native_mm=tuple(points_mm.mean(axis=0).tolist()),
                centre_template_mm=tuple(template_points_mm.mean(axis=0).tolist()),
                regions=get_region_names(template_points_mm, load_builtin_atlas()),
                intensity="",
                score=None,
                p_value=None,
            )
        )
    return findings
