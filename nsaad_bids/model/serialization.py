"""Save and load a model: a directory of NumPy files and model.json.

Each data file is named after a hash of its content, and model.json is replaced last. An existing model
therefore stays valid until the new one is complete, even in a directory that cannot be renamed, such as a
container's mount point.
"""

import gzip
import io
import shutil
from pathlib import Path
from typing import Literal

import numpy as np
from isal import igzip

from nsaad_bids.files import (
    compute_file_sha256,
    remove_temporary_files,
    translate_write_errors,
    write_atomically,
    write_file,
)
from nsaad_bids.model.description import NamedTensors
from nsaad_bids.model.manifest import (
    DATA_FILE_PATTERN,
    MANIFEST,
    REPORT,
    FileEntry,
    Manifest,
    read_manifest,
    serialize_manifest,
    validate_model_directory,
)
from nsaad_bids.model.migrations import unflatten_format_1_weights
from nsaad_bids.model.model import Model, hash_array, hash_arrays
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.version import __version__

# A larger array is stored uncompressed and memory-mapped. A smaller one decompresses quickly.
MAX_COMPRESSED_BYTES = 2**24


def save_model(model: Model, folder: str | Path, *, report: str = "", fingerprint: str = "") -> None:
    """Write a model atomically, in the current format.

    Parameters
    ----------
    model : Model
    folder : str or Path
        A new directory, an empty one, or one that holds a model, which is replaced.
    report : str, optional
        The HTML of report.html.
    fingerprint : str, optional
        A hash of the training inputs and options, by which a rerun skips training.

    Raises
    ------
    OptionError
        If the directory holds other files and no model.
    OutputError
        If it cannot be written.
    """
    directory = Path(folder).resolve()
    validate_model_directory(directory)
    with translate_write_errors(directory):
        if directory.exists():
            _write_model(model, directory, report, fingerprint)
            return
        staging_directory = directory.with_name(f".{directory.name}.new")
        try:
            _write_model(model, staging_directory, report, fingerprint)
            staging_directory.rename(directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _write_model(model: Model, directory: Path, report: str, fingerprint: str) -> None:
    atlas_metadata, atlas_arrays = model.atlas.to_arrays()
    files = (
        *(_write_array(directory, "atlas", name, array) for name, array in atlas_arrays.items()),
        *(_write_array(directory, "method", name, array) for name, array in model.arrays.items()),
        *(_write_tensors(directory, name, tensors) for name, tensors in model.network_tensors.items()),
    )
    manifest = Manifest(
        directory=directory,
        id=model.id,
        version=__version__,
        pipeline_version=model.pipeline_version,
        fingerprint=fingerprint,
        config=model.config,
        atlas=atlas_metadata,
        detector=model.detector,
        controls=model.controls,
        left_out=model.left_out,
        files=files,
    )
    (directory / REPORT).unlink(missing_ok=True)
    write_file(directory / MANIFEST, serialize_manifest(manifest))
    remove_temporary_files(directory)
    current_names = {entry["file"] for entry in files}
    for path in directory.iterdir():
        if DATA_FILE_PATTERN.fullmatch(path.name) and path.name not in current_names:
            path.unlink()
    if report:
        write_file(directory / REPORT, report)


def _write_array(
    directory: Path, owner: Literal["atlas", "method"], name: str, array: np.ndarray
) -> FileEntry:
    compress = array.nbytes <= MAX_COMPRESSED_BYTES
    path = directory / f"{owner}-{name}-{hash_array(array)}.npy{'.gz' if compress else ''}"
    with write_atomically(path) as temporary_path:
        if compress:
            buffer = io.BytesIO()
            np.save(buffer, array, allow_pickle=False)
            temporary_path.write_bytes(gzip.compress(buffer.getbuffer(), compresslevel=6, mtime=0))
        else:
            np.save(temporary_path, array, allow_pickle=False)
    return {"owner": owner, "name": name, "file": path.name, "sha256": compute_file_sha256(path)}


def _write_tensors(directory: Path, name: str, tensors: NamedTensors) -> FileEntry:
    path = directory / f"network-{name}-{hash_arrays(tensors)}.npz"
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **tensors)
    return {"owner": "network", "name": name, "file": path.name, "sha256": compute_file_sha256(path)}


def load_model(folder: str | Path) -> Model:
    """Verify and load a stored model of any released format.

    Parameters
    ----------
    folder : str or Path
        The directory that holds model.json.

    Raises
    ------
    ModelError
        If the model is missing, damaged or newer than this release.
    """
    manifest = read_manifest(Path(folder))
    manifest.verify()
    return open_model(manifest)


def open_model(manifest: Manifest) -> Model:
    """Load a model whose files have been verified."""

    def get_paths(owner: str) -> dict[str, Path]:
        entries = (entry for entry in manifest.files if entry["owner"] == owner)
        return {entry["name"]: manifest.directory / entry["file"] for entry in entries}

    atlas_arrays = {name: _read_array(path) for name, path in get_paths("atlas").items()}
    return Model(
        config=manifest.config,
        atlas=Atlas.from_arrays(manifest.atlas, atlas_arrays),
        arrays={name: _read_array(path) for name, path in get_paths("method").items()},
        controls=manifest.controls,
        left_out=manifest.left_out,
        detector=manifest.detector,
        network_tensors={
            name: unflatten_format_1_weights(_read_array(path))
            if manifest.stored_format == 1
            else read_tensors(path)
            for name, path in get_paths("network").items()
        },
        pipeline_version=manifest.pipeline_version,
    ).with_known_id(manifest.id)


def read_tensors(path: Path) -> NamedTensors:
    """Read the named tensors of one network from an .npz file."""
    with np.load(path) as archive:
        return dict(archive)


def _read_array(path: Path) -> np.ndarray:
    if path.suffix == ".gz":
        return np.load(io.BytesIO(igzip.decompress(path.read_bytes())))
    # Copy-on-write, because the kernels are compiled for writable arrays.
    return np.load(path, mmap_mode="c")
