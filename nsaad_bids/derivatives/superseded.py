"""superseded/ keeps each mask that a person drew or accepted once it no longer applies."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy import numpy as np

from nsaad_bids.derivatives.manual_masks import read_stored_image
from nsaad_bids.derivatives.paths import SUPERSEDED_DIRECTORY, DerivativePaths
from nsaad_bids.derivatives.ratings import ACCEPTED, Amendments, read_stored_ratings
from nsaad_bids.derivatives.schema import ScanRecord
from nsaad_bids.errors import ScanRefused
from nsaad_bids.files import hash_json, write_file
lazy from nsaad_bids.imaging.nifti import serialize_nifti
lazy from nsaad_bids.imaging.volume import Volume

logger = logging.getLogger(__name__)

REASONS = {
    "edited": "it was drawn on an input that has since changed. If it still fits, copy it over the mask",
    "replaced": "a later edit replaced it",
    "conflict": "another rater changed the mask before this edit was saved",
    "accepted": "it was accepted, and the scan's mask has since changed",
    "template": "it is an edit of the template-space mask, which is derived. Edit the native mask instead",
}
"""Why a mask was superseded, by the last word of its name."""
# Enough hexadecimal digits to distinguish the versions of one scan.
TOKEN_LENGTH = 8


def keep_mask(paths: DerivativePaths, record: ScanRecord | None, content: bytes, kind: str) -> Path:
    """Store a mask file under a name that identifies its scan, input and content."""
    words = [_get_input_prefix(paths, record.input_checksum if record else None)]
    if kind == "edited" and record and record.edited_file_checksum:
        words.append(_get_source_word(record.edited_file_checksum))
    words += [f"sha-{hashlib.sha256(content).hexdigest()[:TOKEN_LENGTH]}", f"{kind}.nii.gz"]
    path = _get_directory(paths) / "_".join(words)
    write_file(path, content)
    return path


def keep_accepted_masks(paths: DerivativePaths, record: ScanRecord, successor: ScanRecord | None) -> None:
    """Keep each mask that is accepted under `record` but will not be under `successor`."""
    lapsing_amendments = {
        rating.amendments
        for rating in read_stored_ratings(paths.output_directory).get(paths.scan.name, ())
        if rating.mark == ACCEPTED and rating.is_current(record)
        if not (successor and successor.ok and rating.is_current(successor))
    }
    for amendments in lapsing_amendments if record.ok else ():
        # The label image, because the mask file may already hold an edit. The user may have deleted both.
        with suppress(ScanRefused):
            labels = read_stored_image(paths.labels)
            mask = apply_amendments(labels.volume.with_data(labels.volume.data > 0), paths, amendments)
            keep_mask(paths, record, serialize_nifti(labels.to_source_grid(mask)), "accepted")


def apply_amendments(mask: Volume, paths: DerivativePaths, amendments: Amendments) -> Volume:
    """Return `mask` without the dropped findings, and with the added candidates."""
    data, (dropped, added) = mask.data, amendments
    if dropped:
        data = data & ~np.isin(read_stored_image(paths.labels).volume.data, dropped)
    if added:
        data = data | np.isin(read_stored_image(paths.candidates).volume.data, added)
    return mask.with_data(data)


def find_edited_mask(paths: DerivativePaths, input_checksum: str) -> Path | None:
    """Return the latest mask that was drawn on this input and superseded when the input changed."""
    masks = _get_directory(paths).glob(f"{_get_input_prefix(paths, input_checksum)}_*_edited.nii.gz")
    return max(masks, key=lambda path: path.stat().st_mtime_ns, default=None)


def was_drawn_on_other_input(paths: DerivativePaths, edited_file_checksum: str) -> bool:
    """Whether this file of --edited was applied to an input that the scan no longer has."""
    pattern = f"{paths.scan.name}_input-*_{_get_source_word(edited_file_checksum)}_*_edited.nii.gz"
    return any(_get_directory(paths).glob(pattern))


@contextmanager
def log_superseded_masks(output_directory: Path) -> Iterator[None]:
    """Name each mask that any process supersedes during the block."""
    pattern = f"{SUPERSEDED_DIRECTORY}/sub-*/sub-*.nii.gz"
    earlier_paths = set(output_directory.glob(pattern))
    try:
        yield
    finally:
        for path in sorted(set(output_directory.glob(pattern)) - earlier_paths):
            kind = path.name.removesuffix(".nii.gz").rpartition("_")[2]
            logger.warning("A mask is kept as %s: %s.", path, REASONS.get(kind, kind))


def _get_directory(paths: DerivativePaths) -> Path:
    return paths.output_directory / SUPERSEDED_DIRECTORY / paths.scan.subject


def _get_input_prefix(paths: DerivativePaths, input_checksum: str | None) -> str:
    return f"{paths.scan.name}_input-{(input_checksum or 'unknown')[:TOKEN_LENGTH]}"


def _get_source_word(edited_file_checksum: str) -> str:
    return f"source-{hash_json(edited_file_checksum)[:TOKEN_LENGTH]}"
