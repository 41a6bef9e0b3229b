"""The current status of each scan: its stored record, checked against its input and its files."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nsaad_bids.bids.entities import Scan, parse_entities
from nsaad_bids.derivatives.inputs import has_input_changed, is_unavailable
from nsaad_bids.derivatives.manual_masks import is_mask_unchanged
from nsaad_bids.derivatives.paths import MASK_ENDING, SIDECAR_ENDING, DerivativePaths, lock_subject
from nsaad_bids.derivatives.schema import CONTROL, MISSING, REFUSED, ScanRecord, read_record
from nsaad_bids.errors import ScanFailed, ScanRefused
from nsaad_bids.files import compute_file_sha256
lazy from nsaad_bids.derivatives.edits import apply_edit, restore_template_mask
lazy from nsaad_bids.derivatives.migration import identify_input, migrate_results

INPUT_CHANGED_REASON = "the input has changed since it was processed"


def read_stored_records(
    output_directory: Path, input_root: Path, subject: str = "sub-*"
) -> list[tuple[DerivativePaths, ScanRecord]]:
    """Return every stored record in order, whether or not its input still exists."""
    records = []
    for directories in (f"{subject}/anat", f"{subject}/ses-*/anat"):
        for path in output_directory.glob(f"{directories}/sub-*_{SIDECAR_ENDING}"):
            entities = parse_entities(path.name.removesuffix(SIDECAR_ENDING))
            if record := read_record(DerivativePaths(output_directory, Scan(input_root, "", entities))):
                source = record.sources[0].removeprefix("bids:raw:")
                records.append(
                    (DerivativePaths(output_directory, Scan(input_root / source, source, entities)), record)
                )
    return sorted(records, key=lambda item: item[0].scan.name)


def synchronize_record(
    paths: DerivativePaths, input_file_checksum: str, *, dry_run: bool = False
) -> ScanRecord:
    """Return the scan's current status, after applying what the user has changed in its files.

    Results of release 0.1 are migrated, a mask that was edited in place is applied, and an edit of the
    template-space mask is superseded. With `dry_run` nothing is written. A status that the stored record
    does not have, such as `missing` for a changed input, comes without a fingerprint.
    """
    stored = read_record(paths)
    if stored is None:
        if paths.control_note.exists():
            return ScanRecord(status=CONTROL, reason="the model was trained on this scan")
        return ScanRecord(status=MISSING, reason="no job has finished this scan")
    record = stored
    try:
        if not dry_run:
            record = _repair(paths, record, _is_unmigrated, lambda each: migrate_results(paths, each))
            record = _repair(
                paths, record, _is_unidentified, lambda each: identify_input(paths, each, input_file_checksum)
            )
        elif record.ok and _is_unmigrated(paths, record) and paths.digest.exists():
            record = replace(record, outlines_checksum=compute_file_sha256(paths.digest))
        if has_input_changed(paths.scan.path, input_file_checksum, record):
            return _invalidate(record, MISSING, INPUT_CHANGED_REASON)
        if not record.ok:
            mask_checksum = compute_file_sha256(paths.mask) if paths.mask.exists() else None
            return record if mask_checksum == record.mask_checksum else replace(record, fingerprint="")
        if not paths.mask.exists():
            return _invalidate(record, MISSING, f"{paths.mask.name} was deleted")
        if dry_run:
            return replace(record, fingerprint="") if _is_mask_edited(paths, record) else record
        record = _repair(
            paths, record, _is_template_mask_changed, lambda each: restore_template_mask(paths, each)
        )
    except (ScanRefused, ScanFailed) as error:
        return _invalidate(record, MISSING, f"its results cannot be verified: {error}")
    try:
        return _repair(paths, record, _is_mask_edited, lambda each: apply_edit(paths, each))
    except ScanRefused as error:
        return _invalidate(record, REFUSED, f"{paths.mask.name} was changed, and {error}")
    except ScanFailed as error:
        return _invalidate(record, MISSING, f"its results cannot be verified: {error}")


def _invalidate(record: ScanRecord, status: str, reason: str) -> ScanRecord:
    return replace(record, status=status, reason=reason, fingerprint="")


def _repair(
    paths: DerivativePaths,
    record: ScanRecord,
    is_needed: Callable[[DerivativePaths, ScanRecord], bool],
    action: Callable[[ScanRecord], ScanRecord],
) -> ScanRecord:
    """Apply `action` to a finished scan under the subject's lock, unless another job does so first."""
    if not (record.ok and is_needed(paths, record)):
        return record
    with lock_subject(paths):
        record = read_record(paths) or record
        return action(record) if record.ok and is_needed(paths, record) else record


def _is_unmigrated(paths: DerivativePaths, record: ScanRecord) -> bool:
    return record.mask_voxel_checksum is None


def _is_unidentified(paths: DerivativePaths, record: ScanRecord) -> bool:
    return record.input_checksum is None and not is_unavailable(paths.scan.path)


def _is_template_mask_changed(paths: DerivativePaths, record: ScanRecord) -> bool:
    """The checksum is None while an edit is being applied."""
    path, expected = paths.get_template_path(record.template, MASK_ENDING), record.template_mask_checksum
    return expected is not None and (not path.exists() or compute_file_sha256(path) != expected)


def _is_mask_edited(paths: DerivativePaths, record: ScanRecord) -> bool:
    return not is_mask_unchanged(paths, record)
