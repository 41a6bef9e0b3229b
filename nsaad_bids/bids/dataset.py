"""The input as a whole: a BIDS dataset, a directory of NIfTI files, or one NIfTI file."""

import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nsaad_bids.bids.entities import NIFTI_EXTENSIONS
from nsaad_bids.errors import DatasetError, OptionError
from nsaad_bids.tabular import read_json

DESCRIPTION = "dataset_description.json"
BIDS_VERSION = "1.10.0"
DICOM_MAGIC, DICOM_MAGIC_OFFSET = b"DICM", 128
# Enough paths to reach the images of a PACS export, and few enough to inspect at once.
MAX_DICOM_SEARCH_PATHS = 200


@dataclass(frozen=True)
class InputDataset:
    root: Path
    nifti_files: tuple[str, ...] = ()
    """The names of the images in `root` when the input is not BIDS."""
    is_single_file: bool = False

    def list_subject_labels(self) -> set[str]:
        paths = () if self.nifti_files else self.root.glob("sub-*")
        return {path.name.removeprefix("sub-") for path in paths if "." not in path.name}


def open_dataset(path: Path) -> InputDataset:
    """Identify the kind of input at the absolute `path`. Raises `DatasetError` if it is of no usable kind."""
    if os.path.lexists(path / DESCRIPTION):
        read_json(path / DESCRIPTION)
        return InputDataset(path.resolve())
    if not path.is_dir() and path.name.endswith(NIFTI_EXTENSIONS) and os.path.lexists(path):
        # A link is not resolved, because its own name holds the entities.
        return InputDataset(path.parent.resolve(), (path.name,), is_single_file=True)
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    has_subject_directories = any(path.glob("sub-*/"))
    names = sorted(child.name for child in path.glob("[!.]*") if child.name.endswith(NIFTI_EXTENSIONS))
    if names and not has_subject_directories:
        return InputDataset(path.resolve(), tuple(names))
    if any(map(_is_dicom, [path, *islice(path.rglob("*"), MAX_DICOM_SEARCH_PATHS)])):
        raise DatasetError(
            f"{path} holds DICOM, and the input must be NIfTI. Convert it with dcm2niix, as in "
            "`dcm2niix -z y -o NIFTI_DIR DICOM_DIR`, and pass the T1-weighted file."
        )
    if not path.is_dir():
        raise DatasetError(f"{path} is not a BIDS dataset or a NIfTI file (.nii or .nii.gz)")
    raise DatasetError(
        f"{path} is not a BIDS dataset: it has no {DESCRIPTION}. "
        f'A minimal one is {{"Name": "My study", "BIDSVersion": "{BIDS_VERSION}"}}'
    )


def _is_dicom(path: Path) -> bool:
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return file.read(DICOM_MAGIC_OFFSET + len(DICOM_MAGIC))[DICOM_MAGIC_OFFSET:] == DICOM_MAGIC
    return False


def validate_outside_dataset(directory: Path, role: str, root: Path) -> None:
    """Refuse to write into the input, except into a separate subdirectory such as derivatives/."""
    if directory.is_relative_to(root):
        first_part = next(iter(directory.relative_to(root).parts), None)
        if first_part is None or first_part.startswith("sub-"):
            raise OptionError(
                f"{role} is the input dataset or part of it. Choose a directory such as "
                f"{root / 'derivatives' / 'nsaad'}."
            )
