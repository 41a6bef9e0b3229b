"""Rate or edit one scan, as the review server does. Each function is safe beside other threads and jobs."""

from dataclasses import replace

lazy import nibabel as nb

from nsaad_bids.bids.entities import parse_entities, to_label
from nsaad_bids.cohort.entries import CohortEntry, build_entries
from nsaad_bids.derivatives.inputs import compute_file_checksums
from nsaad_bids.derivatives.manual_masks import (
    compute_voxel_checksum,
    is_mask_unchanged,
    read_manual_mask,
    read_stored_image,
)
from nsaad_bids.derivatives.paths import lock_subject
from nsaad_bids.derivatives.ratings import Rating, read_stored_ratings, store_ratings, validate_rating
from nsaad_bids.derivatives.schema import read_record
from nsaad_bids.derivatives.status import read_stored_records, synchronize_record
from nsaad_bids.derivatives.superseded import keep_mask
from nsaad_bids.errors import DatasetError, NsaadError, ScanFailed, ScanRefused
from nsaad_bids.files import write_file
from nsaad_bids.workflows.settings import Settings
from nsaad_bids.workflows.summary import update_summary
lazy from nsaad_bids.derivatives.edits import apply_edit
lazy from nsaad_bids.imaging.nifti import serialize_nifti


class EditConflict(NsaadError):
    """The scan's mask is no longer the one that the rater saw."""


def load_entry(settings: Settings, name: str) -> CohortEntry:
    """Return the current entry of one scan. Raises `KeyError` if no scan of that name has outputs."""
    output_directory = settings.output_directory
    label = "+".join(map(to_label, parse_entities(f"{name}_").get("sub", "").split("+")))
    stored = read_stored_records(output_directory, settings.bids_directory, f"sub-{label}")
    paths = {paths.scan.name: paths for paths, _ in stored}[name]
    checksums = compute_file_checksums([paths.scan.path], output_directory, 1, update_cache=True)
    record = synchronize_record(paths, checksums[paths.scan.path])
    return build_entries([(paths, record)], read_stored_ratings(output_directory))[0]


def record_rating(settings: Settings, rating: Rating, *, update_tables: bool = True) -> CohortEntry:
    """Merge one rating into the directory's ratings, and return the scan's new entry.

    Raises
    ------
    EditConflict
        If the rating is not of the scan's present mask.
    DatasetError
        If the rating is invalid.
    """
    entry = load_entry(settings, rating.scan)
    rating = replace(rating, rater=" ".join(rating.rater.split()))
    validate_rating(rating, rating.scan)
    if not rating.rater:
        raise DatasetError(f"{rating.scan}: the rating has no rater")
    if not rating.is_current(entry.record):
        raise EditConflict(f"the mask of {rating.scan} has changed since it was loaded")
    entry.validate_amendments(rating)
    store_ratings(settings.output_directory, [rating], {entry.name: entry.record})
    if update_tables:
        update_summary(settings)
    return load_entry(settings, entry.name)


def save_edited_mask(
    settings: Settings,
    name: str,
    mask: nb.Nifti1Image,
    *,
    expected_checksum: str,
    rater: str,
    update_tables: bool = True,
) -> CohortEntry:
    """Replace a scan's mask, update all that derives from it, and return the scan's new entry.

    Another person's edit is kept in superseded/ before it is replaced.

    Parameters
    ----------
    mask : nibabel image
        On the scan's grid, in any voxel order. Every voxel above 0 is lesion.
    expected_checksum : str
        The `mask_checksum` of the record that the edit started from.

    Raises
    ------
    EditConflict
        If the scan's mask has changed since. `mask` is then kept in superseded/.
    DatasetError
        If `mask` is no mask of this scan.
    """
    entry = load_entry(settings, name)
    paths = entry.paths
    with lock_subject(paths):
        try:
            reference = read_stored_image(paths.labels)
            volume = read_manual_mask(mask, reference)
            content = serialize_nifti(reference.to_source_grid(volume))
            record = read_record(paths)
            is_current = entry.record.ok and record and record.ok and is_mask_unchanged(paths, record)
            if not (record and is_current and record.mask_checksum == expected_checksum):
                kept_name = paths.get_relative_name(keep_mask(paths, record, content, "conflict"))
                raise EditConflict(
                    f"the mask of {name} has changed meanwhile. Your edit is kept as {kept_name}"
                )
            if compute_voxel_checksum(volume) != record.mask_voxel_checksum:
                if record.edited and record.edited_by != rater:
                    keep_mask(paths, record, paths.mask.read_bytes(), "replaced")
                write_file(paths.mask, content)
                apply_edit(paths, record, rater)
        except (ScanRefused, ScanFailed) as error:
            raise DatasetError(f"{name}: {error}") from error
    if update_tables:
        update_summary(settings)
    return load_entry(settings, name)
