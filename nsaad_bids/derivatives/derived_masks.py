"""The masks that the summary derives for a scan: the final ones, and those on another template's grid."""

import hashlib
import json
import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.derivatives.manual_masks import compute_voxel_checksum, read_mask
from nsaad_bids.derivatives.paths import DerivativePaths, get_sidecar_path, get_sidecar_paths, lock_subject
from nsaad_bids.errors import OutputError, ScanRefused
from nsaad_bids.files import compute_file_sha256, serialize_json, translate_write_errors, write_file

logger = logging.getLogger(__name__)

FINAL_MASK_ENDING = "desc-final_mask.nii.gz"


def is_derived_mask_current(mask: Path, source_hash: str, spatial_reference: str | None) -> bool:
    """Whether the file was made from this source, on this grid. Raises `OutputError` if it was edited."""
    fields = _read_fields(mask)
    if _is_edited(mask, fields):
        raise OutputError(
            f"{mask} was changed by hand, and is not overwritten. Move it out of the output directory. "
            "To use a correction, pass it in native space to `participant --edited`."
        )
    is_same_source = (fields.get("Basis"), fields.get("SpatialReference")) == (source_hash, spatial_reference)
    return is_same_source and mask.exists()


def write_derived_mask(
    paths: DerivativePaths, mask: Path, content: bytes, source_hash: str, fields: dict[str, Any]
) -> None:
    """Write a mask, and a sidecar with those of `fields` that are not None."""
    sidecars = _get_sidecars(paths, mask)
    fields = {
        "Type": "Lesion",
        "Sources": [f"bids::{paths.get_relative_name(paths.mask)}"],
        "Scan": paths.scan.name,
        "Basis": source_hash,
        **{key: value for key, value in fields.items() if value is not None},
        "MaskChecksum": hashlib.sha256(content).hexdigest(),
    }
    with lock_subject(paths):
        sidecars[0].unlink(missing_ok=True)
        write_file(mask, content)
        for sidecar in reversed(sidecars):
            write_file(sidecar, serialize_json(fields))


def remove_derived_masks(paths: DerivativePaths, current_masks: Collection[Path] = ()) -> None:
    """Remove the scan's derived masks and transforms, except `current_masks` and edited masks."""
    pattern = paths.get_template_path("*", "desc-*_mask.nii.gz").name
    masks = {paths.get_native_path(FINAL_MASK_ENDING), *paths.directory.glob(pattern)}
    for mask in masks.difference(current_masks):
        fields = _read_fields(mask)
        if fields.get("Scan") != paths.scan.name:
            continue
        if _is_edited(mask, fields):
            logger.warning("%s is out of date, but was changed by hand, so it is kept.", mask)
            continue
        with translate_write_errors(mask):
            for path in (mask, *reversed(_get_sidecars(paths, mask))):
                path.unlink(missing_ok=True)
    for space in STANDARD_SPACES:
        for path in (paths.get_transform_path("T1w", space), paths.get_transform_path(space, "T1w")):
            if path not in current_masks:
                with translate_write_errors(path):
                    path.unlink(missing_ok=True)


def _get_sidecars(paths: DerivativePaths, mask: Path) -> list[Path]:
    return get_sidecar_paths(mask, is_template_space=mask != paths.get_native_path(FINAL_MASK_ENDING))


def _read_fields(mask: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(get_sidecar_path(mask).read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def _is_edited(mask: Path, fields: dict[str, Any]) -> bool:
    if (
        "MaskChecksum" not in fields
        or not mask.exists()
        or compute_file_sha256(mask) == fields["MaskChecksum"]
    ):
        return False
    with suppress(ScanRefused):
        return compute_voxel_checksum(read_mask(mask)) != fields.get("MaskVoxelChecksum")
    return True
