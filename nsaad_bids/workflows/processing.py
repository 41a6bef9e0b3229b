"""One scan, from its input file to its outputs. This runs in a worker."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from nsaad_bids.derivatives.inputs import compute_input_checksum, write_control_note
from nsaad_bids.derivatives.manual_masks import (
    AUTOMATIC_ORIGIN,
    compute_voxel_checksum,
    measure_edit,
    read_manual_mask,
    read_mask,
    serialize_signed_mask,
)
from nsaad_bids.derivatives.schema import (
    CONTROL,
    EDITED_FROM_DIRECTORY,
    EDITED_IN_PLACE,
    FAILED,
    OK,
    REFUSED,
    ScanRecord,
)
from nsaad_bids.derivatives.serializers import serialize_results
from nsaad_bids.derivatives.superseded import was_drawn_on_other_input
from nsaad_bids.derivatives.writer import (
    MaskChanged,
    remove_outputs,
    switch_input,
    write_failure,
    write_results,
)
from nsaad_bids.errors import ModelError, ScanRefused
from nsaad_bids.execution.task import TaskResult
from nsaad_bids.imaging.nifti import SourceImage, read_image
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.detection import DetectionResult, detect_lesions
from nsaad_bids.model.manifest import read_manifest
from nsaad_bids.model.model import Model, hash_array
from nsaad_bids.model.serialization import open_model
from nsaad_bids.reports.digest import list_qc_warnings, serialize_scan_digest
from nsaad_bids.workflows.pages import serialize_scan_figures, update_subject_page
from nsaad_bids.workflows.tasks import ScanTask, build_scan_result


def process_scan(task: ScanTask) -> TaskResult:
    """Process one scan and write its outputs. The main process records an exception or a dead worker."""
    model = _load_model(task.model_directory, task.record.model_id, task.record.false_alarm_rate)
    paths, record = task.paths, task.record
    try:
        image = read_image(task.scan.path)
        record = replace(record, input_checksum=compute_input_checksum(image.volume))
        record = _detect_and_write(task, record, image, model)
    except ScanRefused as error:
        record = write_failure(paths, record.with_status(REFUSED, str(error)))
    except MaskChanged:
        reason = "its mask was edited during the run; that mask is kept, and the next run uses it"
        return build_scan_result(record.with_status(FAILED, reason))
    update_subject_page(paths)
    return build_scan_result(record)


def _detect_and_write(task: ScanTask, record: ScanRecord, image: SourceImage, model: Model) -> ScanRecord:
    paths = task.paths
    origin, stored_mask_checksum = switch_input(paths, record)
    voxel_checksum = hash_array(image.volume.data)
    if any(control.checksum == voxel_checksum for control in model.controls):
        remove_outputs(paths)
        write_control_note(paths, record.input_file_checksum or "", voxel_checksum)
        return ScanRecord(status=CONTROL)

    manual_mask = None
    is_stored_mask_used = origin is not None and (origin == EDITED_IN_PLACE or task.edited_mask is None)
    if is_stored_mask_used:
        manual_mask = read_manual_mask(paths.mask, image)
    elif task.edited_mask and not was_drawn_on_other_input(paths, record.edited_file_checksum or ""):
        manual_mask = read_manual_mask(task.edited_mask, image, model.atlas.output_grid)
        origin = EDITED_FROM_DIRECTORY
    contrasts = task.scan.contrasts
    result, automatic_result = _detect(
        image, model, manual_mask, {suffix: each.path for suffix, each in contrasts.items()}
    )
    record = replace(
        record, sources=(task.scan.uri, *(contrasts[suffix].uri for suffix in result.registered_contrasts))
    )
    record = replace(record, edited=origin, edited_file_checksum=origin and record.edited_file_checksum)
    record = _complete_record(record, result, automatic_result)

    contents = serialize_results(
        paths,
        result,
        automatic_result,
        lambda: {paths.figures: serialize_scan_figures(result)},
        lambda: {paths.digest: serialize_scan_digest(result, record)},
    )
    mask_checksum = stored_mask_checksum
    if not is_stored_mask_used:
        contents[paths.mask] = content = serialize_signed_mask(result.mask, origin or AUTOMATIC_ORIGIN)
        mask_checksum = hashlib.sha256(content).hexdigest()
    return write_results(paths, replace(record, mask_checksum=mask_checksum), contents, stored_mask_checksum)


def _detect(
    image: SourceImage, model: Model, manual_mask: Volume | None, contrasts: Mapping[str, Path]
) -> tuple[DetectionResult, DetectionResult | None]:
    """Return the result for the final mask, and the automatic one. A manual mask overrides a refusal."""
    try:
        automatic_result = detect_lesions(image, model, None, contrasts=contrasts)
    except ScanRefused:
        if manual_mask is None:
            raise
        automatic_result = None
    if manual_mask is None and automatic_result:
        return automatic_result, automatic_result
    assert manual_mask is not None
    return detect_lesions(
        image, model, image.to_source_grid(manual_mask), contrasts=contrasts
    ), automatic_result


def _complete_record(
    record: ScanRecord, result: DetectionResult, automatic_result: DetectionResult | None
) -> ScanRecord:
    mask, quality = read_mask(result.mask), result.quality
    volume_ml = round(result.volume_ml, 3)
    automatic_volume_ml: float | None = volume_ml
    added_ml: float | None = 0.0
    if result is not automatic_result:
        automatic_mask = read_mask(automatic_result.mask) if automatic_result else None
        automatic_volume_ml, added_ml = measure_edit(mask, automatic_mask)
    return replace(
        record,
        status=OK,
        finding_count=len(result.findings),
        volume_ml=volume_ml,
        automatic_volume_ml=automatic_volume_ml,
        added_ml=added_ml,
        brain_ml=round(result.detection.brain_ml, 1),
        contrasts=tuple(result.contrasts),
        p_value_contrasts=tuple(result.p_value_contrasts),
        score=result.score,
        p_value=result.p_value,
        match=quality.match,
        contrast=quality.contrast,
        coverage=quality.coverage,
        stripped=quality.stripped,
        volumes_ml=(automatic_result or result).compute_volumes(result.manual_mask),
        warnings=tuple(quality.warnings),
        qc_warnings=tuple(list_qc_warnings(result)),
        mask_voxel_checksum=compute_voxel_checksum(mask),
    )


@lru_cache(maxsize=1)
def _load_model(directory: Path, model_id: str, false_alarm_rate: float | None) -> Model:
    """The main process has verified the files once, for all its workers."""
    manifest = read_manifest(directory)
    if manifest.id != model_id:
        raise ModelError(f"the model in {directory} was replaced during this run. Run it again.")
    return open_model(manifest).with_false_alarm_rate(false_alarm_rate)
