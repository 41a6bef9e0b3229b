"""Replace a scan's results, in an order that is safe to resume after a kill at any moment."""

import hashlib
from contextlib import suppress
from dataclasses import replace

from nsaad_bids.bids.entities import parse_entities
from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.derivatives.dataset import set_ignored
from nsaad_bids.derivatives.derived_masks import remove_derived_masks
from nsaad_bids.derivatives.manual_masks import get_manual_origin
from nsaad_bids.derivatives.paths import DerivativePaths, lock_subject
from nsaad_bids.derivatives.schema import EDITED_IN_PLACE, MISSING, ScanRecord, read_record, serialize_record
from nsaad_bids.derivatives.serializers import CANDIDATES, IMAGE_OUTPUTS, LABELS, TEMPLATE_MASK, Contents
from nsaad_bids.derivatives.superseded import find_edited_mask, keep_accepted_masks, keep_mask
from nsaad_bids.errors import OutputError
from nsaad_bids.files import (
    compute_file_sha256,
    write_file,
)

INTERRUPTED_REASON = "its job was interrupted, or is still running"


class MaskChanged(Exception):
    """The user saved the mask while its scan was being processed."""


def write_record(paths: DerivativePaths, record: ScanRecord) -> ScanRecord:
    write_file(paths.sidecar, serialize_record(record))
    return record


def compute_content_checksums(paths: DerivativePaths, space: str, contents: Contents) -> tuple[str, str]:
    """Return the `outlines_checksum` and the `template_mask_checksum` of a record with these files."""

    def compute_sha256(*parts: bytes | str) -> str:
        return hashlib.sha256(b"".join(part for part in parts if isinstance(part, bytes))).hexdigest()

    labels, candidates = (contents.get(output.get_path(paths, space), b"") for output in (LABELS, CANDIDATES))
    return compute_sha256(labels, candidates), compute_sha256(contents[TEMPLATE_MASK.get_path(paths, space)])


def switch_input(paths: DerivativePaths, record: ScanRecord) -> tuple[str | None, str | None]:
    """Prepare the outputs for the input that `record` identifies.

    If the stored outputs belong to another input, they are removed, and their edited and accepted masks
    are kept in superseded/. A mask that was drawn on this input earlier is restored from there.

    Returns
    -------
    origin, checksum : str or None
        How the stored mask was edited, and its SHA-256. None unless it is edited.
    """
    with lock_subject(paths):
        previous = read_record(paths)
        if previous and previous.input_checksum not in (None, record.input_checksum):
            if get_manual_origin(paths, previous):
                keep_mask(paths, previous, paths.mask.read_bytes(), "edited")
            _remove_results(paths, previous, None, origin=None)
            previous = write_record(paths, _mark_interrupted(replace(record, edited_file_checksum=None)))
        restored = find_edited_mask(paths, record.input_checksum or "")
        if restored and previous and not previous.ok and not paths.mask.exists():
            previous = write_record(paths, _mark_interrupted(replace(previous, edited=EDITED_IN_PLACE)))
            restored.replace(paths.mask)
        origin = get_manual_origin(paths, previous)
        return origin, origin and compute_file_sha256(paths.mask)


def write_results(
    paths: DerivativePaths, record: ScanRecord, contents: Contents, manual_mask_checksum: str | None
) -> ScanRecord:
    """Replace the scan's results with `contents`, and return the stored record.

    `manual_mask_checksum` is that of `switch_input`. Raises `MaskChanged` if it is out of date.
    """
    with lock_subject(paths):
        previous = read_record(paths)
        origin = get_manual_origin(paths, previous)
        stored_checksum = origin and compute_file_sha256(paths.mask)
        if stored_checksum not in (manual_mask_checksum, record.mask_checksum):
            raise MaskChanged
        if previous and origin and paths.mask not in contents:
            record = replace(
                record, edited_file_checksum=previous.edited_file_checksum, edited_by=previous.edited_by
            )
        if previous and previous.mask_checksum and previous.mask_voxel_checksum == record.mask_voxel_checksum:
            # Ratings refer to this checksum, and a file that was only saved again must not invalidate them.
            record = replace(record, mask_checksum=previous.mask_checksum) if origin else record
        elif origin and paths.mask in contents and stored_checksum != record.mask_checksum:
            keep_mask(paths, previous, paths.mask.read_bytes(), "replaced")
        outlines_checksum, template_mask_checksum = compute_content_checksums(
            paths, record.template, contents
        )
        record = replace(
            record,
            outlines_checksum=outlines_checksum,
            template_mask_checksum=template_mask_checksum,
            files=tuple(sorted(map(paths.get_relative_name, contents))),
        )
        return _replace_results(paths, previous, record, contents, origin)


def write_failure(paths: DerivativePaths, record: ScanRecord) -> ScanRecord:
    """Replace the scan's results with the record of a refusal or failure. An edited mask stays in place."""
    with lock_subject(paths):
        previous = read_record(paths)
        origin = get_manual_origin(paths, previous)
        if previous and origin and not record.edited_file_checksum:
            record = replace(record, edited_file_checksum=previous.edited_file_checksum)
        record = replace(
            record,
            edited=origin,
            mask_checksum=origin and compute_file_sha256(paths.mask),
            input_checksum=record.input_checksum or (previous.input_checksum if previous else None),
        )
        return _replace_results(paths, previous, record, {}, origin)


def remove_outputs(paths: DerivativePaths) -> None:
    """Remove what an earlier run wrote for a scan that now gets no outputs. An edited mask stays in place."""
    if paths.directory.exists():
        with lock_subject(paths):
            previous = read_record(paths)
            _remove_results(paths, previous, None, get_manual_origin(paths, previous))
            paths.sidecar.unlink(missing_ok=True)


def _replace_results(
    paths: DerivativePaths,
    previous: ScanRecord | None,
    record: ScanRecord,
    contents: Contents,
    origin: str | None,
) -> ScanRecord:
    try:
        _remove_results(paths, previous, record, origin)
        for path, content in contents.items():
            write_file(path, content)
        # BIDS does not allow a sidecar without its image.
        pattern = f"/{paths.get_relative_name(paths.sidecar)}"
        set_ignored(paths.output_directory, [pattern], ignored=not paths.mask.exists())
        return write_record(paths, record)
    except OutputError:
        # On a full disk, partial results only take the space that the other scans need.
        with suppress(OSError):
            for path in contents.keys() - {paths.mask}:
                path.unlink(missing_ok=True)
        raise


def _mark_interrupted(record: ScanRecord) -> ScanRecord:
    return replace(record, status=MISSING, reason=INTERRUPTED_REASON, fingerprint="", files=())


def _remove_results(
    paths: DerivativePaths, previous: ScanRecord | None, successor: ScanRecord | None, origin: str | None
) -> None:
    """Remove only the names that a run writes, so that the user's own files are safe.

    The record is invalidated first, and keeps the input's identity for an edited mask that stays in place.
    """
    if previous:
        keep_accepted_masks(paths, previous, successor)
        template_mask = TEMPLATE_MASK.get_path(paths, previous.template)
        is_described = previous.ok and previous.template_mask_checksum is not None and template_mask.exists()
        if is_described and compute_file_sha256(template_mask) != previous.template_mask_checksum:
            keep_mask(paths, previous, template_mask.read_bytes(), "template")
        if origin is None:
            paths.mask.unlink(missing_ok=True)
        write_record(paths, _mark_interrupted(replace(previous, edited=origin)))
    transforms = paths.directory.glob(paths.get_transform_path("T1w", "*").name)
    # The files of the standard spaces are derived masks and their transforms.
    spaces = [*{parse_entities(path.name)["to"] for path in transforms}.difference(STANDARD_SPACES)]
    for path in (
        *([] if origin else [paths.mask]),
        *(paths.figures, paths.digest, paths.control_note),
        # Release 0.1 stored HTML in place of `paths.figures`.
        paths.figures.with_name(f"{paths.scan.name}_section.html"),
        *(
            path
            for output in IMAGE_OUTPUTS
            for space in (spaces if output.is_template_space else [""])
            for path in output.get_all_paths(paths, space)
        ),
        *(paths.get_transform_path(space, "T1w") for space in spaces),
        *(paths.get_transform_path("T1w", space) for space in spaces),
    ):
        path.unlink(missing_ok=True)
    remove_derived_masks(paths)
