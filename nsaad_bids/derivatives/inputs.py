"""Identify the input that a scan's outputs belong to, so that a changed or absent input is noticed."""

import hashlib
import json
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from nsaad_bids.derivatives.manual_masks import read_stored_image
from nsaad_bids.derivatives.paths import CONTROL_NOTES_DIRECTORY, DerivativePaths, get_lock_path
from nsaad_bids.derivatives.schema import ScanRecord
from nsaad_bids.errors import ScanRefused
from nsaad_bids.files import (
    acquire_lock,
    compute_file_checksum,
    serialize_json,
    translate_write_errors,
    update_file,
)
lazy from nsaad_bids.imaging.volume import Volume

CHECKSUM_CACHE_FILE = "logs/checksums.json"
# What git-annex and Git LFS leave in place of a dropped file.
POINTER_PREFIXES = (b"/annex/objects/", b"version https://git-lfs")


def compute_file_checksums(
    paths: Sequence[Path], output_directory: Path, thread_count: int, *, update_cache: bool
) -> dict[Path, str]:
    """Return the content checksum of each file, reading only those that changed since they were cached."""
    cache_path = output_directory / CHECKSUM_CACHE_FILE
    cache, keys = _read_dictionary(cache_path), {path: _get_cache_key(path) for path in paths}
    uncached = {key: path for path, key in keys.items() if key not in cache}
    with ThreadPoolExecutor(thread_count) as pool:
        computed = dict(zip(uncached, pool.map(compute_file_checksum, uncached.values()), strict=True))
    additions = {key: checksum for key, checksum in computed.items() if checksum[0].isdigit()}
    if additions and update_cache:
        with acquire_lock(get_lock_path(output_directory, "checksums")):
            update_file(cache_path, json.dumps(_read_dictionary(cache_path) | additions))
    cache |= computed
    return {path: cache[key] for path, key in keys.items()}


def _get_cache_key(path: Path) -> str:
    """Unlike the modification time, the inode change time cannot be preserved by a copy."""
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return str(path)


def is_unavailable(path: Path) -> bool:
    """Whether the file's content is absent or unreadable, as after ``datalad drop``, rather than changed."""
    try:
        with path.open("rb") as file:
            return file.read(64).startswith(POINTER_PREFIXES)
    except OSError:
        return True


def compute_input_checksum(scan: Volume) -> str:
    """Hash the voxels and their position, which recompression and header anonymization do not change."""
    digest = hashlib.sha256(scan.data.data)
    digest.update((scan.affine.round(2) + 0.0).tobytes())
    return digest.hexdigest()


def has_input_changed(path: Path, file_checksum: str, record: ScanRecord) -> bool:
    if record.input_file_checksum in (None, file_checksum) or is_unavailable(path):
        return False
    try:
        return compute_input_checksum(read_stored_image(path).volume) != record.input_checksum
    except ScanRefused:
        return True


def write_control_note(paths: DerivativePaths, file_checksum: str, voxel_checksum: str) -> None:
    """Record that the model was trained on this file, so that it is neither read again nor `missing`."""
    update_file(paths.control_note, serialize_json({"Input": file_checksum, "Voxels": voxel_checksum}))


def is_noted_control(paths: DerivativePaths, file_checksum: str, control_checksums: Collection[str]) -> bool:
    note = _read_dictionary(paths.control_note)
    return note.get("Input") == file_checksum and note.get("Voxels") in control_checksums


def remove_other_control_notes(output_directory: Path, control_checksums: Collection[str]) -> None:
    directory = output_directory / CONTROL_NOTES_DIRECTORY
    with translate_write_errors(directory):
        for path in directory.glob("sub-*.json"):
            if _read_dictionary(path).get("Voxels") not in control_checksums:
                path.unlink(missing_ok=True)


def _read_dictionary(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        return {}
