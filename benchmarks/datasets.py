"""Build BIDS datasets from the public files that datasets.tsv lists, each at a pinned commit.

The files are for evaluation on your own machine. Several sources forbid redistribution or state no license.
"""

import argparse
import csv
import gzip
import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

import nibabel as nb
import numpy as np
from scipy import ndimage

from nsaad_bids.files import write_file
from nsaad_bids.imaging.nifti import GZIP_MAGIC, read_image, serialize_nifti, to_nifti
from nsaad_bids.imaging.volume import Volume

SOURCE_TABLE = Path(__file__).with_suffix(".tsv")
DOWNLOAD_URL = "https://raw.githubusercontent.com/{repository}/{commit}/{path}"
DOWNLOAD_TIMEOUT_S = 120
# The path of each kind of image in a dataset. The keys are the table's columns.
IMAGE_PATHS = {
    "T1w": "{subject}/anat/{subject}_T1w.nii.gz",
    "FLAIR": "{subject}/anat/{subject}_FLAIR.nii.gz",
    "T2w": "{subject}/anat/{subject}_T2w.nii.gz",
    "lesion": "derivatives/lesions/{subject}/anat/{subject}_desc-lesion_mask.nii.gz",
    "labels": "derivatives/labels/{subject}/anat/{subject}_dseg.nii.gz",
}
# Relative to WM, the 85th percentile of a skull-stripped scan.
CSF_INTENSITY, CSF_NOISE_STD, MIN_TISSUE_INTENSITY = 0.3, 0.015, 0.1
# Closes the sulci and fissures of a tissue mask.
CLOSING_RADIUS_MM = 5
WM_UINT8_VALUE = 140


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def list_scans(dataset: Path) -> list[Path]:
    return sorted(dataset.glob("sub-*/anat/*_T1w.nii.gz"))


def list_subjects(dataset: Path) -> list[str]:
    """Return the subjects with a lesion mask, or all subjects if the dataset has no masks."""
    mask_directory = dataset / "derivatives/lesions"
    return sorted(
        path.name for path in (mask_directory if mask_directory.exists() else dataset).glob("sub-*")
    )


def get_image_path(dataset: Path, subject: str, kind: str = "T1w") -> Path:
    return dataset / IMAGE_PATHS[kind].format(subject=subject)


def read_volume(dataset: Path, subject: str, kind: str = "T1w") -> Volume:
    return read_image(get_image_path(dataset, subject, kind)).volume


def write_volume(volume: Volume, dataset: Path, subject: str, kind: str = "T1w") -> None:
    write_file(get_image_path(dataset, subject, kind), serialize_nifti(to_nifti(volume)))


def write_description(dataset: Path) -> None:
    """Write dataset_description.json. Builders write it last, so it marks a dataset as complete."""
    write_file(
        dataset / "dataset_description.json", json.dumps({"Name": dataset.name, "BIDSVersion": "1.10.0"})
    )


def is_complete(dataset: Path) -> bool:
    return (dataset / "dataset_description.json").exists()


def restore_csf(image: nb.Nifti1Image) -> nb.Nifti1Image:
    """Raise all intracranial voxels of a 1 mm ARC scan to the CSF intensity.

    The source has zeros in healthy CSF but not inside the manual mask, which would leak the ground truth.
    """
    data = image.get_fdata(dtype=np.float32)
    data = data / np.percentile(data[data > 0], 85)
    padding = CLOSING_RADIUS_MM + 1
    distance_to_tissue = ndimage.distance_transform_edt(
        np.pad(data <= MIN_TISSUE_INTENSITY, padding, constant_values=True)
    )
    depth = ndimage.distance_transform_edt(ndimage.binary_fill_holes(distance_to_tissue <= CLOSING_RADIUS_MM))
    is_intracranial = depth[*[slice(padding, -padding)] * 3] > CLOSING_RADIUS_MM - 1
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(data.shape, np.float32), 0.6)
    restored = np.maximum(data, CSF_INTENSITY + CSF_NOISE_STD * noise / noise.std()) * is_intracranial
    return nb.Nifti1Image(np.rint(WM_UINT8_VALUE * restored).clip(0, 255).astype(np.uint8), image.affine)


def convert_to_nifti(content: bytes, source_name: str, transform: str) -> bytes:
    """Return the bytes of a .nii.gz file. A NIfTI file without a transform keeps its header and voxels."""
    if source_name.endswith(".mgz"):
        image = nb.MGHImage.from_bytes(gzip.decompress(content))
        return serialize_nifti(nb.Nifti1Image(np.asarray(image.dataobj), image.affine))
    if transform == "restore_csf":
        return serialize_nifti(restore_csf(nb.Nifti1Image.from_bytes(gzip.decompress(content))))
    return content if content.startswith(GZIP_MAGIC) else gzip.compress(content, 1, mtime=0)


@dataclass(frozen=True)
class DatasetStore:
    """Finds a dataset among prebuilt ones, or builds it from local clones or by download."""

    build_directory: Path
    prebuilt_directories: Sequence[Path] = ()
    clone_directory: Path | None = None

    def get_dataset(self, name: str) -> Path:
        for directory in self.prebuilt_directories:
            if (directory / name).is_dir():
                return (directory / name).resolve()
        dataset = (self.build_directory / name).resolve()
        if not is_complete(dataset):
            self._build_dataset(dataset)
        return dataset

    def _build_dataset(self, dataset: Path) -> None:
        rows = [row for row in read_table(SOURCE_TABLE) if row["dataset"] == dataset.name]
        if not rows:
            raise SystemExit(f"{SOURCE_TABLE.name} lists no dataset named {dataset.name}")
        for row in rows:
            for kind in filter(row.get, IMAGE_PATHS):
                # Lesion shapes have no scan, and are stored as a flat list of files.
                path = (
                    get_image_path(dataset, f"sub-{row['subject']}", kind)
                    if row["T1w"]
                    else dataset / f"{row['subject']}.nii.gz"
                )
                if not path.exists():
                    content = self._read_source(row["repository"], row["commit"], row[kind])
                    write_file(
                        path, convert_to_nifti(content, row[kind], row["transform"] if kind == "T1w" else "")
                    )
        write_description(dataset)

    def _read_source(self, repository: str, commit: str, path: str) -> bytes:
        if self.clone_directory is None:
            url = DOWNLOAD_URL.format(repository=repository, commit=commit, path=quote(path))
            try:
                with urlopen(url, timeout=DOWNLOAD_TIMEOUT_S) as response:
                    return response.read()
            except OSError as error:
                raise SystemExit(f"cannot download {url}: {error}") from error
        clone = self.clone_directory / repository.replace("/", "+") / "repo"
        git_directory = clone / ".git" if (clone / ".git").exists() else clone
        process = subprocess.run(
            ["git", f"--git-dir={git_directory}", "show", f"{commit}:{path}"], capture_output=True
        )
        if process.returncode:
            raise SystemExit(f"cannot read {commit}:{path} from {clone}: {process.stderr.decode().strip()}")
        return process.stdout


def add_clones_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clones",
        type=Path,
        metavar="DIR",
        help="read from git clones at DIR/OWNER+NAME/repo; download nothing",
    )


def main() -> None:
    names = sorted({row["dataset"] for row in read_table(SOURCE_TABLE)})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("names", nargs="*", choices=names, help="default: all")
    add_clones_option(parser)
    options = parser.parse_args()
    store = DatasetStore(options.output_directory, clone_directory=options.clones)
    for name in options.names or names:
        print(store.get_dataset(name))


if __name__ == "__main__":
    main()
