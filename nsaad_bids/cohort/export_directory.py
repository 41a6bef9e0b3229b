"""The directory of an export, in which only the files that the export wrote are replaced or removed."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nsaad_bids.bids.dataset import validate_outside_dataset
from nsaad_bids.errors import DatasetError, OptionError, OutputError
from nsaad_bids.files import (
    compute_file_sha256,
    hash_json,
    remove_temporary_files,
    serialize_json,
    translate_write_errors,
    write_file,
)
from nsaad_bids.tabular import MAX_TABLE_BYTES, read_json

logger = logging.getLogger(__name__)

# In logs/, so that nothing but the export itself is copied over a dataset.
MANIFEST_DIRECTORY = "logs/exports"


def validate_export_directory(directory: Path, option: str, input_root: Path, output_directory: Path) -> None:
    """Raise `OptionError` if writing to ``directory`` would change the input or the output directory."""
    directory = directory.resolve()
    validate_outside_dataset(directory, f"{option} {directory}", input_root)
    if directory.is_relative_to(output_directory.resolve()):
        raise OptionError(
            f"{option} {directory} lies in the output directory. Choose a directory outside it."
        )
    if directory.exists() and not directory.is_dir():
        raise OptionError(f"{option} {directory} is a file, not a directory")


class ExportDirectory:
    """A context manager. Call `update_file` for each file of the export, and then `remove_stale_files`.

    A manifest records the source hash and the checksum of each file that was written.
    """

    def __init__(self, directory: Path, option: str, input_root: Path, output_directory: Path) -> None:
        self.directory, self._option = directory.resolve(), option
        self._protected_directories = input_root, output_directory
        self._manifest_path = (
            output_directory / MANIFEST_DIRECTORY / f"{hash_json([option, str(self.directory)])}.json"
        )
        self._manifest: dict[str, list[str]] = {}
        with suppress(DatasetError):
            self._manifest = read_json(self._manifest_path, MAX_TABLE_BYTES)
        self._current_names: set[str] = set()

    def __enter__(self) -> ExportDirectory:
        return self

    def __exit__(self, *_: object) -> None:
        write_file(self._manifest_path, serialize_json(self._manifest))

    def update_file(self, name: str, source_hash: str, build_content: Callable[[], bytes]) -> None:
        """Write the file at the relative path ``name``, unless it was built from ``source_hash`` already.

        Raises `OutputError` if that would replace a file that this export did not write, or that has changed.
        """
        path = self.directory / name
        if not (path.exists() and self._manifest.get(name, [None])[0] == source_hash):
            # A subdirectory may be a link into the input.
            validate_export_directory(path.parent, self._option, *self._protected_directories)
            content = build_content()
            # A file with the right content is adopted, as after a killed run or a move of the directory.
            if not (path.is_file() and path.read_bytes() == content):
                if os.path.lexists(path) and not self._is_own_file(name):
                    raise OutputError(
                        f"{path} was changed, or not written by {self._option}, so it is not overwritten. "
                        "Move it away, or choose another directory."
                    )
                write_file(path, content)
            self._manifest[name] = [source_hash, compute_file_sha256(path)]
        self._current_names.add(name)

    def update_text(self, name: str, text: str) -> None:
        self.update_file(name, hash_json(text), text.encode)

    def remove_stale_files(self) -> None:
        """Remove what earlier exports wrote and this one did not, such as the files of a rejected scan."""
        with translate_write_errors(self.directory):
            for directory in {(self.directory / name).parent for name in self._current_names}:
                remove_temporary_files(directory)
            for name in sorted(self._manifest.keys() - self._current_names):
                path = self.directory / name
                if self._is_own_file(name):
                    path.unlink()
                    with suppress(OSError):
                        for parent in Path(name).parents[:-1]:
                            (self.directory / parent).rmdir()
                elif path.exists():
                    logger.warning("%s is out of date, but was changed, so it is kept.", path)
                del self._manifest[name]

    def _is_own_file(self, name: str) -> bool:
        path = self.directory / name
        return (
            name in self._manifest and path.is_file() and compute_file_sha256(path) == self._manifest[name][1]
        )
