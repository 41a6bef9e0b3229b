"""Atomic writes, locks between jobs, and checksums."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isal import isal_zlib
lazy from filelock import SoftFileLease, Timeout

from nsaad_bids.errors import OutputError

logger = logging.getLogger(__name__)

TEMPORARY_PREFIX = ".partial-"
"""The name prefix of a file that is still being written."""
# Larger files are identified by size and modification time, since reading them would dominate a rerun.
MAX_CHECKSUM_BYTES = 2**28
# A lock expires this long after its last heartbeat: long enough for a stalled file server or a busy node.
LEASE_DURATION_S = 30.0


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an ``OSError``, such as a full disk or a read-only directory, into an ``OutputError``."""
    try:
        yield
    except OSError as error:
        # numpy reports a short write without an errno.
        raise OutputError(f"cannot write {path}: {error.strerror or 'is the disk full?'}") from error


def get_temporary_path(path: Path) -> Path:
    """Return a unique sibling of ``path`` with its extension, by which some libraries select a format."""
    return path.with_name(f"{TEMPORARY_PREFIX}{os.urandom(4).hex()}{path.suffix}")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to ``path`` if the block succeeds."""
    temporary_path = get_temporary_path(path)
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_file(path: Path, content: bytes | str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def update_file(path: Path, text: str) -> None:
    """Write ``text`` to ``path``, unless the file already has that content."""
    with suppress(OSError):
        if path.read_bytes() == text.encode():
            return
    write_file(path, text)


def serialize_json(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files of killed runs. Hold the lock that all writers of ``directory`` take."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        path.unlink()


@contextmanager
def acquire_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock across processes and nodes, waiting for it if necessary. Not reentrant.

    The lock is a lease: a marker file, created with ``O_EXCL`` and refreshed by a heartbeat thread. ``flock``
    is unsuitable, since Lustre and GPFS may reject it or confine it to one node. The lease of a killed
    process is taken over at once on the same host, and after it expires on any other.
    """
    # The extension avoids the empty files that version 0.1 left under the bare name.
    marker_path = path.with_name(f"{path.name}.lease")
    lease = SoftFileLease(
        marker_path, lease_duration=LEASE_DURATION_S, heartbeat_interval=LEASE_DURATION_S / 6
    )
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        while not lease.is_locked:
            marker_version = _read_marker_version(marker_path)
            try:
                lease.acquire(timeout=1.1 * LEASE_DURATION_S)
            except Timeout:
                logger.info("Waiting for the job that holds the lock %s.", marker_path)
                _remove_expired_marker(marker_path, marker_version)
    try:
        yield
    finally:
        with translate_write_errors(path):
            lease.release()


def _read_marker_version(marker_path: Path) -> tuple[int, int] | None:
    """Return the marker's inode and modification time. Opening it bypasses the NFS attribute cache."""
    with suppress(FileNotFoundError), marker_path.open("rb") as file:
        stat_result = os.fstat(file.fileno())
        return stat_result.st_ino, stat_result.st_mtime_ns
    return None


def _remove_expired_marker(marker_path: Path, previous_version: tuple[int, int] | None) -> None:
    """Remove the marker if it has had no heartbeat since ``previous_version`` was read.

    filelock 4.7 never takes over an empty marker, nor any marker on a file system without
    ``RENAME_EXCHANGE``, such as NFS. A second lease keeps two waiters from both removing a marker.
    """
    with suppress(Timeout), SoftFileLease(f"{marker_path}.recovery", timeout=0):
        if previous_version is not None and _read_marker_version(marker_path) == previous_version:
            marker_path.unlink(missing_ok=True)


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_file_checksum(path: Path) -> str:
    """Return the size and CRC-32 of a file. Every rerun reads every input, so SHA-256 is too slow."""
    try:
        stat_result = path.stat()
        if stat_result.st_size > MAX_CHECKSUM_BYTES:
            return f"{stat_result.st_size} bytes at {stat_result.st_mtime_ns}"
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(2**18):
                checksum = isal_zlib.crc32(block, checksum)
    except OSError as error:
        return f"unreadable: {error.strerror}"
    return f"{stat_result.st_size} bytes, CRC {checksum:08x}"


def hash_json(content: Any) -> str:
    """Return a 16-digit hexadecimal hash of JSON-serializable ``content``."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
