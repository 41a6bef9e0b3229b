"""Export the final masks as lesion ROIs, and the scans with their lesions filled."""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nb
import numpy as np
from tqdm import tqdm

from nsaad_bids.bids.dataset import BIDS_VERSION, DESCRIPTION, InputDataset
from nsaad_bids.bids.discovery import format_truncated_list
from nsaad_bids.bids.entities import Scan, get_suffix, parse_entities
from nsaad_bids.cohort.entries import CohortEntry
from nsaad_bids.cohort.export_directory import ExportDirectory
from nsaad_bids.derivatives.dataset import GENERATOR
from nsaad_bids.derivatives.paths import get_sidecar_path
from nsaad_bids.errors import DatasetError, ScanFailed, ScanRefused
from nsaad_bids.files import hash_json, serialize_json
from nsaad_bids.imaging.nifti import SourceImage, read_image, serialize_nifti
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.tabular import MAX_JSON_BYTES, read_json, read_text
from nsaad_bids.version import __version__
lazy from nsaad_bids.analysis.filling import fill_lesion
lazy from nsaad_bids.preprocessing.spaces import load_corrected_atlas

logger = logging.getLogger(__name__)

ROI_ENDING = "label-lesion_roi.nii.gz"
ROI_IGNORE_PATTERN = "*lesion_roi.nii.gz"
# Filling a 1 mm head takes about 500 MB, and its kernels use the remaining cores.
MAX_FILLING_THREADS = 2
FILLED_README = f"""\
Lesion-filled T1-weighted images, written by {GENERATOR} under the names and on the grids of its inputs.

The tissue in and beside each lesion mask is synthetic: it comes from the other hemisphere or from an atlas.
Use these images for registration and segmentation, and exclude the lesion from any measurement.
"""


def export_rois(entries: Sequence[CohortEntry], dataset: InputDataset, export: ExportDirectory) -> None:
    """Write each final mask where fMRIPrep, sMRIPrep and QSIPrep look for a raw dataset's lesion ROI."""
    ignore_path = dataset.root / ".bidsignore"
    lines = read_text(ignore_path, MAX_JSON_BYTES).splitlines() if ignore_path.exists() else []
    lines += [] if ROI_IGNORE_PATTERN in lines else [ROI_IGNORE_PATTERN]
    export.update_text(ignore_path.name, "".join(f"{line}\n" for line in lines))
    replaced_names = []
    for entry in entries:
        name = entry.paths.get_relative_name(entry.paths.get_native_path(ROI_ENDING))
        export.update_file(name, entry.final.source_hash, partial(_serialize_roi, entry))
        if (dataset.root / name).exists() and (dataset.root / name).read_bytes() != (
            export.directory / name
        ).read_bytes():
            replaced_names.append(name)
    export.remove_stale_files()
    logger.info("Exported the lesion ROIs: %s", export.directory)
    if replaced_names:
        logger.warning(
            "Copying them over the input would replace: %s.", format_truncated_list(replaced_names)
        )
    scan_counts = Counter(entry.scan.subject for entry in entries)
    if subjects := [subject for subject, count in scan_counts.items() if count > 1]:
        logger.warning(
            "fMRIPrep, sMRIPrep and QSIPrep take one ROI for each subject, so select one with their "
            "--bids-filter-file for: %s.",
            format_truncated_list(subjects),
        )


def _serialize_roi(entry: CohortEntry) -> bytes:
    final = entry.final
    return serialize_nifti(final.image.to_source_grid(final.native))


def export_filled_scans(
    entries: Sequence[CohortEntry], dataset: InputDataset, export: ExportDirectory, thread_count: int
) -> None:
    """Write a BIDS dataset of the lesion-filled T1w images, with their inputs' metadata.

    Raises `DatasetError`, after all other scans are written, if an input cannot be read or filled.
    """
    source_description = {} if dataset.nifti_files else read_json(dataset.root / DESCRIPTION)
    description = {
        "Name": "Lesion-filled T1w images",
        "BIDSVersion": BIDS_VERSION,
        # Other BIDS Apps expect raw data, and a derivative's entities are valid only in a derivative.
        "DatasetType": source_description.get("DatasetType", "raw"),
        "GeneratedBy": [{"Name": GENERATOR, "Version": __version__}],
    }
    export.update_text(DESCRIPTION, serialize_json(description))
    export.update_text("README", FILLED_README)

    def export_scan(entry: CohortEntry) -> str | None:
        name = _get_filled_name(entry, dataset)
        source_hash = hash_json([entry.final.source_hash, __version__])
        try:
            export.update_file(
                name, source_hash, partial(_serialize_filled_scan, entry, name.endswith(".gz"))
            )
        except (ScanRefused, ScanFailed) as error:
            return f"{entry.name} ({error})"
        if metadata := _read_metadata(entry.scan, dataset):
            export.update_text(get_sidecar_path(Path(name)).as_posix(), serialize_json(metadata))
        return None

    with ThreadPoolExecutor(min(thread_count, MAX_FILLING_THREADS)) as pool:
        results = pool.map(export_scan, entries)
        failures = list(
            filter(None, tqdm(results, "Filling", len(entries), unit="scan", disable=None, leave=False))
        )
    export.remove_stale_files()
    if failures:
        raise DatasetError(
            f"not filled, and missing from {export.directory}: {format_truncated_list(failures)}"
        )
    logger.info("Exported the lesion-filled dataset: %s", export.directory)


def _get_filled_name(entry: CohortEntry, dataset: InputDataset) -> str:
    if dataset.nifti_files:
        return entry.paths.get_relative_name(entry.paths.get_native_path("T1w.nii.gz"))
    return entry.scan.source


def _read_metadata(scan: Scan, dataset: InputDataset) -> dict[str, Any]:
    """Return the scan's metadata, merged from its sidecars by the inheritance principle."""
    if dataset.nifti_files:
        sidecar = get_sidecar_path(scan.path)
        return read_json(sidecar) if sidecar.exists() else {}
    entities = parse_entities(scan.path.name)
    metadata: dict[str, Any] = {}
    for directory in reversed(Path(scan.source).parents):
        sidecars = (dataset.root / directory).glob(f"*{get_suffix(scan.path.name)}.json")
        for sidecar in sorted(sidecars, key=lambda path: len(path.name)):
            if parse_entities(sidecar.name).items() <= entities.items():
                metadata |= read_json(sidecar)
    return metadata


def _serialize_filled_scan(entry: CohortEntry, is_compressed: bool) -> bytes:
    final, scan = entry.final, read_image(entry.scan.path)
    filled = fill_lesion(scan.volume, final.native, final.template_to_scan, load_corrected_atlas())
    image = _restore_data_type(filled, scan, entry.scan.path)
    return serialize_nifti(image) if is_compressed else image.to_bytes()


def _restore_data_type(filled: Volume, scan: SourceImage, path: Path) -> nb.Nifti1Image:
    """Return ``filled`` with the file's data type and scaling, so that unchanged voxels are bit-identical."""
    proxy: Any = nb.load(path).dataobj  # type: ignore[attr-defined]
    stored = nb.orientations.apply_orientation(
        proxy.get_unscaled().reshape(proxy.shape[:3]), scan.orientation
    )
    stored = stored.astype(stored.dtype.newbyteorder("="))
    is_changed = (filled.data != scan.volume.data) & ~np.isnan(filled.data)
    values = (filled.data[is_changed] - proxy.inter) / proxy.slope
    if stored.dtype.kind != "f":
        values = np.rint(values).clip(np.iinfo(stored.dtype).min, np.iinfo(stored.dtype).max)
    stored[is_changed] = values
    image = scan.to_source_grid(filled.with_data(stored))
    image.header.set_slope_inter(proxy.slope, proxy.inter)
    return image
