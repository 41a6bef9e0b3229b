"""Preprocess healthy and unlabelled scans into the compact arrays that the trainer reads."""

import argparse
import csv
from collections.abc import Sequence
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy import ndimage

from nsaad_bids.execution.resources import set_thread_limit
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.transforms import resample, sample_voxels
from nsaad_bids.imaging.volume import Volume, get_bounding_box
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.preprocessing.intensity import normalize_intensities, sanitize_intensities
from nsaad_bids.preprocessing.pipeline import preprocess_scan
from nsaad_bids.preprocessing.scan import classify_tissues
from nsaad_bids.registration.engines import DEFAULT_ENGINE, DeformableConfig
from training.labels import HINDBRAIN_OFFSET, QUANTIZATION_STEPS, Label

# The other 112 healthy subjects stay unseen by the lesion network, and calibrate the built-in model.
LESION_TRAINING_SUBJECTS = 20
DLMUSE_VENTRICLES = (4, 11, 49, 50, 51, 52)
DLMUSE_WM = (35, 40, 41, 61, 62, *range(81, 96))
DLMUSE_HINDBRAIN = (11, 35, 38, 39, 40, 41, 71, 72, 73)


def list_scans(dataset: Path) -> list[Path]:
    return sorted(dataset.glob("sub-*/anat/*_T1w.nii.gz"))


def select_lesion_training_scans(dataset: Path) -> list[Path]:
    """Select subjects evenly over the age range, so that the remaining ones keep its distribution."""
    with (dataset / "participants.tsv").open() as table:
        ages = {row["participant_id"]: float(row["age"]) for row in csv.DictReader(table, delimiter="\t")}
    scans = sorted(list_scans(dataset), key=lambda path: ages[path.parts[-3]])
    return [scans[index] for index in np.linspace(0, len(scans) - 1, LESION_TRAINING_SUBJECTS, dtype=int)]


def convert_dlmuse_labels(dlmuse: np.ndarray) -> np.ndarray:
    intracranial = ndimage.binary_fill_holes(ndimage.binary_closing(dlmuse > 0, iterations=2)) | (dlmuse > 0)
    labels = np.select(
        [np.isin(dlmuse, DLMUSE_VENTRICLES), np.isin(dlmuse, DLMUSE_WM), dlmuse > 1, intracranial],
        [Label.VENTRICLE, Label.WM, Label.GM, Label.CSF],
    )
    return (labels + HINDBRAIN_OFFSET * np.isin(dlmuse, DLMUSE_HINDBRAIN)).astype(np.uint8)


def prepare_subject(job: tuple[str, Path], output_directory: Path) -> None:
    role, path = job
    subject, atlas = path.parts[-3], load_builtin_atlas()
    output_path = output_directory / f"{role}_{subject}.npz"
    if output_path.exists():
        return
    source = read_image(path).volume
    scan, aligned = (
        sanitize_intensities(source),
        preprocess_scan(source, atlas, DEFAULT_ENGINE, DeformableConfig()),
    )
    voxels = aligned.template_to_scan.inverse.map_grid(scan.grid, atlas.grid)
    bias = sample_voxels(aligned.bias.data, voxels.clip(0, np.reshape(atlas.grid.shape, (3, 1, 1, 1)) - 1))
    bias *= resample(aligned.anatomy.bias, scan.grid, fill=1).data
    image = normalize_intensities(scan.data / bias, aligned.tissue_intensities)
    label_paths = list(path.parents[2].glob(f"derivatives/labels/{subject}/anat/*_dseg.nii.gz"))
    if label_paths:
        labels = convert_dlmuse_labels(
            resample(read_image(label_paths[0]).volume, scan.grid, nearest=True).data
        )
    else:
        # The lesion task needs only the intracranial cavity and the ventricles.
        tissues = resample(classify_tissues(aligned), scan.grid, nearest=True).data
        labels = np.where(tissues == Label.VENTRICLE, tissues, (tissues > 0) * Label.GM).astype(np.uint8)
        image *= labels > 0
    box = get_bounding_box(np.ones_like(labels) if label_paths else labels, 2)
    cropped = Volume(image, scan.affine).crop(box)
    save_subject(output_path, cropped, labels[box], aligned.affine.affine)


def save_subject(path: Path, image: Volume, labels: np.ndarray, template_to_scan: np.ndarray) -> None:
    np.savez_compressed(
        path,
        image=np.rint(QUANTIZATION_STEPS * image.data).clip(0, 255).astype(np.uint8),
        labels=labels,
        template_to_voxel=np.linalg.inv(image.affine) @ template_to_scan,
    )


def prepare_atlas(output_directory: Path) -> None:
    """Write the mean head as a subject, with its brain structures continued outward as compartments."""
    atlas = load_builtin_atlas()
    nearest = ndimage.distance_transform_edt(~atlas.brain, return_distances=False, return_indices=True)
    labels = atlas.brain * np.where(atlas.ventricles > 50, Label.VENTRICLE, Label.GM)
    save_subject(
        output_directory / "atlas.npz", atlas.to_volume(atlas.head), labels.astype(np.uint8), np.eye(4)
    )
    np.save(output_directory / "compartments.npy", atlas.structure_labels[tuple(nearest)])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--labelled", type=Path, required=True, help="healthy heads with DLMUSE labels")
    parser.add_argument("--healthy", type=Path, required=True, help="healthy brains at 1 mm")
    parser.add_argument("--strokes", type=Path, required=True, help="left-sided strokes; no mask is read")
    options = parser.parse_args(arguments)
    options.output_directory.mkdir(parents=True, exist_ok=True)
    prepare_atlas(options.output_directory)
    shared = select_lesion_training_scans(options.labelled)
    jobs = [("shared" if path in shared else "anatomy", path) for path in list_scans(options.labelled)]
    jobs += [("healthy", path) for path in select_lesion_training_scans(options.healthy)]
    jobs += [("stroke", path) for path in list_scans(options.strokes)]
    with get_context("fork").Pool(initializer=set_thread_limit, initargs=(1,)) as pool:
        pool.map(partial(prepare_subject, output_directory=options.output_directory), jobs, 1)


if __name__ == "__main__":
    main()
