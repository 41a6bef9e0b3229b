"""The summary level: bring the cohort's tables, maps and pages up to date with the whole directory.

No numerical library is imported unless something has to be written.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

lazy from tqdm import tqdm

from nsaad_bids.bids.discovery import format_truncated_list, list_scans
from nsaad_bids.bids.entities import Scan
from nsaad_bids.bids.masks import find_masks
from nsaad_bids.bids.participants import read_participant_columns
from nsaad_bids.cohort.entries import Cohort, CohortEntry, StatusList, build_entries, read_cohort_statuses
from nsaad_bids.cohort.export_directory import ExportDirectory, validate_export_directory
from nsaad_bids.cohort.ratings import DISPUTED, EDITED, LAPSED
from nsaad_bids.derivatives.dataset import write_description
from nsaad_bids.derivatives.derived_masks import remove_derived_masks
from nsaad_bids.derivatives.paths import RATINGS_FILE, get_lock_path
from nsaad_bids.derivatives.ratings import (
    REJECTED,
    TO_EDIT,
    UNREVIEWED,
    Rating,
    merge_ratings,
    read_rating_files,
    read_stored_ratings,
    store_ratings,
)
from nsaad_bids.derivatives.schema import FAILED, MISSING, REFUSED
from nsaad_bids.errors import DatasetError, NoScansError
from nsaad_bids.files import (
    acquire_lock,
    hash_json,
    remove_temporary_files,
    serialize_json,
    translate_write_errors,
    write_file,
)
from nsaad_bids.tabular import MAX_TABLE_BYTES, read_json
from nsaad_bids.version import __version__
from nsaad_bids.workflows.pages import render_cohort, write_subject_page
from nsaad_bids.workflows.settings import Settings, record_settings
lazy from nsaad_bids.cohort.exports import export_filled_scans, export_rois
lazy from nsaad_bids.cohort.spaces import SpaceOptions, write_standard_spaces
lazy from nsaad_bids.cohort.tables import CohortWriter
lazy from nsaad_bids.imaging.threads import set_thread_count

logger = logging.getLogger(__name__)

SUMMARY_PAGE = "summary.html"
# What the last summary was made from, and the files that it wrote.
STATE_FILE = "logs/summary.json"
# The optional cohort files, by which stale ones are found if the state file is lost.
OPTIONAL_FILE_PATTERNS = (
    "summary_atlas-*_loads.*",
    "space-*_desc-overlap_probseg.*",
    "space-*_desc-*_counts.*",
)
REVIEW_NOTES = {
    REJECTED: "Rejected, and left out",
    TO_EDIT: "To be edited, and left out until the mask changes",
    EDITED: "Corrected since they were rated, and kept",
    LAPSED: "Rated for a mask that has since changed, so kept unreviewed",
    UNREVIEWED: "Kept without a rating",
}


def run_summary(settings: Settings) -> int:
    """Return the number of selected scans that were refused, failed or are missing."""
    for option, directory in _get_export_directories(settings).items():
        validate_export_directory(directory, option, settings.bids_directory, settings.output_directory)
    cohort = update_summary(settings)
    selected = _select_entries(cohort.entries, settings)
    if not settings.dry_run:
        record_settings(settings)
        _write_exports(cohort, settings)
    _log_statuses(selected)
    return sum(entry.record.status in (REFUSED, FAILED, MISSING) for entry in selected)


def load_cohort(settings: Settings, scans: Sequence[Scan] | None = None) -> Cohort:
    """Return the whole directory's cohort, after applying edits and the files of --review.

    `scans` saves indexing the dataset again, if the caller has the scans of all subjects and sessions.
    """
    output_directory, dataset = settings.output_directory, settings.dataset
    if scans is None:
        scans = list_scans(dataset, filters=settings.filters)
    participant_columns = _read_participant_columns(settings)
    truths = _find_truths(settings, scans)
    statuses = read_cohort_statuses(
        output_directory, dataset, scans, settings.nprocs, dry_run=settings.dry_run
    )
    if not scans and not any(record.sources for _, record in statuses):
        raise NoScansError(f"{dataset.root} holds no selected scan named sub-*/[ses-*/]anat/*_T1w.nii[.gz]")
    new_ratings = _read_new_ratings(settings, statuses)
    is_reviewed = bool(new_ratings) or (output_directory / RATINGS_FILE).exists()
    records = {paths.scan.name: record for paths, record in statuses}
    if is_reviewed and not settings.dry_run:
        ratings = store_ratings(output_directory, new_ratings, records)
    else:
        ratings = merge_ratings(read_stored_ratings(output_directory), new_ratings, records)
    return Cohort(build_entries(statuses, ratings), is_reviewed, participant_columns, truths)


def update_summary(settings: Settings, scans: Sequence[Scan] | None = None) -> Cohort:
    """Write the cohort's files unless they are current, one job at a time. `scans` is as in `load_cohort`."""
    if settings.dry_run:
        cohort = load_cohort(settings, scans)
    else:
        with acquire_lock(get_lock_path(settings.output_directory, "summary")):
            cohort = load_cohort(settings, scans)
            _update_files(cohort, settings)
    for notice in cohort.notices:
        logger.warning("%s", notice)
    if cohort.reviewed:
        _log_review(cohort.entries, settings)
    return cohort


def update_space_outputs(settings: Settings, entries: Sequence[CohortEntry]) -> None:
    """Write the outputs of --output-spaces for a few scans, in a run that writes no summary."""
    is_reviewed = (settings.output_directory / RATINGS_FILE).exists()
    for entry in entries:
        if entry.included:
            write_standard_spaces(entry.final, settings.output_spaces, is_reviewed=is_reviewed)


def _get_export_directories(settings: Settings) -> dict[str, Path]:
    directories = {"--export-roi": settings.export_roi, "--export-filled": settings.export_filled}
    return {option: directory for option, directory in directories.items() if directory}


def _write_exports(cohort: Cohort, settings: Settings) -> None:
    entries = [entry for entry in cohort.entries if entry.included]
    for option, directory in _get_export_directories(settings).items():
        set_thread_count(settings.nprocs)
        with (
            acquire_lock(get_lock_path(settings.output_directory, "summary")),
            ExportDirectory(directory, option, settings.bids_directory, settings.output_directory) as export,
        ):
            if option == "--export-roi":
                export_rois(entries, settings.dataset, export)
            else:
                export_filled_scans(entries, settings.dataset, export, settings.nprocs)


def _select_entries(entries: Sequence[CohortEntry], settings: Settings) -> list[CohortEntry]:
    """Labels select what is logged and counted in the exit status. They do not affect the files."""
    selections = {"sub": settings.participant_labels, "ses": settings.session_labels}
    selected = [
        entry
        for entry in entries
        if all(not labels or entry.scan.entities.get(key) in labels for key, labels in selections.items())
    ]
    if not selected:
        raise NoScansError(f"no scan in {settings.bids_directory} matches the selection")
    return selected


def _read_new_ratings(settings: Settings, statuses: StatusList) -> list[Rating]:
    ratings = read_rating_files(settings.review)
    if not settings.review:
        return ratings
    entries = {entry.name: entry for entry in build_entries(statuses, {})}
    unknown_names = {rating.scan for rating in ratings} - entries.keys()
    if all(rating.scan in unknown_names for rating in ratings):
        file_names = format_truncated_list([str(path) for path in settings.review])
        raise DatasetError(f"no scan of this dataset has a rating in {file_names}")
    if unknown_names:
        logger.warning("Rated, but not in this dataset: %s.", format_truncated_list(sorted(unknown_names)))
    for rating in ratings:
        if rating.scan in entries:
            entries[rating.scan].validate_amendments(rating)
    return ratings


def _read_participant_columns(settings: Settings) -> dict[str, dict[str, str]]:
    try:
        return read_participant_columns(settings.bids_directory, settings.report_columns)
    except DatasetError as error:
        logger.warning("The figures cannot be grouped: %s", error)
        return {}


def _find_truths(settings: Settings, scans: Sequence[Scan]) -> dict[str, Path]:
    if settings.truth is None:
        return {}
    truths = find_masks(settings.truth, list_scans(settings.dataset) if settings.filters else scans)
    if not truths:
        raise DatasetError(f"{settings.truth} holds no mask for any scan of this dataset")
    for name in sorted(truths.keys() - {scan.name for scan in scans}):
        logger.warning(
            "The filter excludes %s, so %s counts only if that scan has results.", name, truths[name]
        )
    return truths


def _update_files(cohort: Cohort, settings: Settings) -> None:
    output_directory = settings.output_directory
    try:
        previous = read_json(output_directory / STATE_FILE, MAX_TABLE_BYTES)
    except DatasetError:
        previous = {}
    fingerprint = _compute_fingerprint(cohort, settings)
    if previous.get("fingerprint") == fingerprint and all(
        _get_size_and_mtime(output_directory / name) == expected
        for name, expected in previous["files"].items()
    ):
        logger.info("The summary is up to date: %s", output_directory / SUMMARY_PAGE)
        return

    write_description(output_directory, settings.bids_directory)
    with (
        acquire_lock(get_lock_path(output_directory, "ratings")),
        acquire_lock(get_lock_path(output_directory, "dataset")),
        translate_write_errors(output_directory),
    ):
        remove_temporary_files(output_directory)
    previous_files = dict.fromkeys(name for name in previous.get("files", {}) if "/" not in name)
    write_file(output_directory / STATE_FILE, serialize_json({"files": previous_files}))
    cohort_files, scan_files = _write_files(cohort, settings)

    stale_files = {output_directory / name for name in previous_files}
    stale_files.update(path for pattern in OPTIONAL_FILE_PATTERNS for path in output_directory.glob(pattern))
    for path in sorted(stale_files.difference(cohort_files)):
        logger.info("Removing %s, which the present settings do not produce.", path.name)
        with translate_write_errors(path):
            path.unlink(missing_ok=True)
    files = {
        path.relative_to(output_directory).as_posix(): _get_size_and_mtime(path)
        for path in (*cohort_files, *scan_files)
    }
    write_file(output_directory / STATE_FILE, serialize_json({"fingerprint": fingerprint, "files": files}))
    logger.info("Wrote the summary: %s", output_directory / SUMMARY_PAGE)


def _write_files(cohort: Cohort, settings: Settings) -> tuple[list[Path], set[Path]]:
    """Return the files that describe the cohort, and the masks and transforms of single scans."""
    set_thread_count(settings.nprocs)
    options = SpaceOptions(
        output_template=settings.output_template,
        output_spaces=settings.output_spaces,
        atlases=settings.atlases,
        atlas_space=settings.atlas_space,
    )
    writer = CohortWriter(cohort, settings.output_directory, options)
    for _ in tqdm(
        writer.add_entries(), "Summary", len(cohort.entries), unit="scan", delay=3, disable=None, leave=False
    ):
        pass
    writer.write_tables()
    overlaps = {name: writer.overlaps[space] for name, space in writer.templates.items()}
    file_names = [path.name for path in writer.cohort_files if path.suffix != ".json"]
    writer.write_text(SUMMARY_PAGE, render_cohort(cohort, writer.rows, overlaps, file_names))
    scan_files = set(writer.scan_files)
    for entry in cohort.entries:
        # The outputs of any other scan stay as they are until participant replaces them.
        if entry.record.ok:
            remove_derived_masks(entry.paths, scan_files)
    for _, subject_entries in groupby(cohort.entries, lambda entry: entry.scan.subject):
        write_subject_page(list(subject_entries))
    return writer.cohort_files, scan_files


def _compute_fingerprint(cohort: Cohort, settings: Settings) -> str:
    """Hash all that the cohort's files depend on."""
    option_files = [*cohort.truths.values(), *filter(None, [settings.output_template]), *settings.atlases]
    for atlas in settings.atlases:
        option_files += sorted(path for path in atlas.parent.glob("*") if path.suffix in (".tsv", ".txt"))
    dependencies: list[Any] = [
        __version__,
        [
            [entry.name, entry.checksum, entry.record.ok and entry.paths.digest.exists()]
            for entry in cohort.entries
        ],
        [cohort.reviewed, cohort.participant_columns, list(cohort.truths)],
        [[path.name, _get_size_and_mtime(path)] for path in option_files],
        [settings.output_spaces, settings.atlas_space],
    ]
    return hash_json(dependencies)


def _get_size_and_mtime(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _log_statuses(entries: Sequence[CohortEntry]) -> None:
    counts = Counter(entry.record.status for entry in entries)
    logger.info("Scans: %s.", ", ".join(f"{count} {status}" for status, count in counts.items()))
    if names := [entry.name for entry in entries if entry.record.ok and entry.record.warnings]:
        logger.warning("With a quality warning, in the column `doubts`: %s.", format_truncated_list(names))
    if names := [entry.name for entry in entries if entry.record.status == REFUSED]:
        logger.warning("Refused, for the reasons in summary.tsv: %s.", format_truncated_list(names))
    labels = {
        entry.scan.entities["sub"]: None for entry in entries if entry.record.status in (MISSING, FAILED)
    }
    if labels:
        logger.warning(
            "Missing or failed. Run participant again with: --participant-label %s", " ".join(labels)
        )


def _log_review(entries: Sequence[CohortEntry], settings: Settings) -> None:
    if not settings.review:
        logger.info(
            "The ratings in %s apply. Delete it to undo them.", settings.output_directory / RATINGS_FILE
        )
    logger.info("Kept, and listed in summary_final.tsv: %d.", sum(entry.included for entry in entries))
    for review, note in REVIEW_NOTES.items():
        if names := [entry.name for entry in entries if entry.record.ok and entry.rating.review == review]:
            level = logging.WARNING if review == LAPSED else logging.INFO
            logger.log(level, "%s: %s.", note, format_truncated_list(names))
    for entry in entries:
        if entry.rating.review == DISPUTED:
            logger.warning("Raters disagree on %s, which is left out: %s.", entry.name, entry.rating)
