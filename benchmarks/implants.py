"""Datasets of synthetic lesions in real healthy scans, with exact ground truth.

Implants have no mass effect and sharper boundaries than real lesions. They detect regressions and blind
spots, and overestimate the accuracy on patients.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

import nsaad_bids
from benchmarks.datasets import (
    DatasetStore,
    get_image_path,
    is_complete,
    list_subjects,
    read_volume,
    write_description,
    write_volume,
)
from nsaad_bids.imaging.filters import apply_gaussian_filter
from nsaad_bids.imaging.metrics import compute_volume_ml
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.transforms import Transform, resample_mask
from nsaad_bids.imaging.volume import Volume

SEED = 7
SIZE_CLASSES_ML = {"tiny": (0.3, 1), "small": (1, 5), "medium": (5, 25), "large": (25, 250)}
BLIND_SPOTS = ("cerebellum", "brainstem", "midline", "bilateral", "brighter", "second")
BLIND_SPOT_ML, FIRST_LESION_ML, SECOND_LESION_ML = (2, 20), (40, 100), (2, 5)
# DLMUSE label indices.
VENTRICLES, BRAINSTEM, CEREBELLUM = (4, 11, 49, 50, 51, 52), (35,), (38, 39, 40, 41, 71, 72, 73)
# Intensities relative to WM.
CSF_INTENSITY, MIN_TISSUE_INTENSITY, BLOOD_INTENSITIES, NOISE_STD = 0.2, 0.35, (1.25, 1.7), 0.02
# The fraction of the way from the tissue's intensity to that of CSF.
SEVERITIES = (0.45, 1.0)
BOUNDARY_SIGMA_MM, TEXTURE_SIGMA_MM, SHAPE_SIGMA_MM = 0.8, 2.5, 5.0
TEXTURE_STD, SHAPE_STD = 0.2, 0.15


@dataclass(frozen=True, eq=False)
class HealthyScan:
    """A scan that receives implants: skull-stripped, or with DLMUSE labels."""

    scan: Volume
    labels: np.ndarray
    """Nonzero inside the brain."""
    scan_to_template: Transform
    rng: np.random.Generator

    @cached_property
    def wm_intensity(self) -> float:
        return float(np.percentile(self.scan.data[self.labels > 0], 85))

    @cached_property
    def template_points_mm(self) -> np.ndarray:
        return self.scan_to_template(self.scan.grid.get_points_mm())

    def generate_noise(self, sigma_mm: float) -> np.ndarray:
        white_noise = self.rng.standard_normal(self.scan.grid.shape, np.float32)
        noise = apply_gaussian_filter(white_noise, sigma_mm / self.scan.grid.spacing_mm)
        return noise / noise.std()

    def insert_lesion(
        self, mask: np.ndarray, *, is_hyperintense: bool = False, texture_std: float = 0
    ) -> Volume:
        """Blend the voxels of `mask` toward the intensity of CSF or of blood."""
        data = self.scan.data / self.wm_intensity
        weight = apply_gaussian_filter(mask, BOUNDARY_SIGMA_MM / self.scan.grid.spacing_mm) * (data > 0)
        if is_hyperintense:
            target = np.full_like(data, self.rng.uniform(*BLOOD_INTENSITIES))
        else:
            severity = self.rng.uniform(*SEVERITIES) * (
                1 + texture_std * self.generate_noise(TEXTURE_SIGMA_MM)
            )
            target = data + severity.clip(0, 1) * np.minimum(CSF_INTENSITY - data, 0)
        target = np.abs(target + NOISE_STD * self.rng.standard_normal(data.shape, np.float32))
        return self.scan.with_data(np.rint(1000 * (data + weight * (target - data))).astype(np.int16))

    def fit_stroke_shape(self, shape_paths: list[Path], limits_ml: tuple[float, float]) -> np.ndarray:
        """Return a random shape's largest component, clipped to tissue, with a volume within the limits."""
        tissue = (self.labels > 0) & (self.scan.data > MIN_TISSUE_INTENSITY * self.wm_intensity)
        for index in self.rng.permutation(len(shape_paths)):
            shape = read_image(shape_paths[index]).volume
            components = ndimage.label(shape.data > 0.5, np.ones((3, 3, 3)))[0]
            largest = shape.with_data(components == np.bincount(components[components > 0]).argmax())
            mask = resample_mask(largest, self.scan.grid, self.scan_to_template).data & tissue
            if limits_ml[0] <= compute_volume_ml(self.scan.with_data(mask)) < limits_ml[1]:
                return mask
        raise SystemExit(f"none of {len(shape_paths)} shapes has a volume within {limits_ml} ml in this scan")

    def generate_blob(self, center_mm: np.ndarray, tissue: np.ndarray, volume_ml: float) -> np.ndarray:
        """Return an irregular sphere of this volume, inside `tissue`."""
        distance = np.linalg.norm(self.template_points_mm - center_mm, axis=-1)
        distance *= np.exp(SHAPE_STD * self.generate_noise(SHAPE_SIGMA_MM))
        fraction = min(volume_ml / compute_volume_ml(self.scan.with_data(tissue)), 0.8)
        return tissue & (distance <= np.quantile(distance[tissue], fraction))

    def sample_volume_ml(self, limits_ml: tuple[float, float]) -> float:
        return float(np.exp(self.rng.uniform(*np.log(limits_ml))))

    def generate_blind_spot(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of all lesions, and the labels of the lesions that must each be detected."""
        if kind in ("cerebellum", "brainstem"):
            tissue = np.isin(self.labels, CEREBELLUM if kind == "cerebellum" else BRAINSTEM)
        else:
            tissue = ~np.isin(self.labels, (0, *VENTRICLES, *BRAINSTEM, *CEREBELLUM))
        x_mm = self.template_points_mm[..., 0]
        is_lateral = np.abs(x_mm) > 20
        is_allowed = {"midline": np.abs(x_mm) < 2, "bilateral": is_lateral, "second": is_lateral}.get(
            kind, True
        )
        center_mm = self.rng.choice(self.template_points_mm[tissue & is_allowed])
        volume_ml = self.sample_volume_ml(SECOND_LESION_ML if kind == "second" else BLIND_SPOT_ML)
        lesion = self.generate_blob(center_mm, tissue, volume_ml)
        if kind == "bilateral":
            mirror_lesion = self.generate_blob(center_mm * (-1, 1, 1), tissue, volume_ml)
            return lesion | mirror_lesion, np.where(mirror_lesion, 2, lesion)
        if kind == "second":
            contralateral = tissue & (x_mm * np.sign(center_mm[0]) < -3)
            first_center_mm = self.rng.choice(self.template_points_mm[contralateral & is_lateral])
            first_lesion = self.generate_blob(
                first_center_mm, contralateral, self.sample_volume_ml(FIRST_LESION_ML)
            )
            return lesion | first_lesion, lesion
        return lesion, lesion


def iter_healthy_scans(dataset: Path, case_count: int) -> Iterator[tuple[HealthyScan, range]]:
    """Yield every second scan, with the indices of its cases. The other scans are left for tuning."""
    subjects = list_subjects(dataset)[1::2]
    for index, subject in enumerate(subjects[:case_count]):
        scan = read_volume(dataset, subject)
        has_labels = get_image_path(dataset, subject, "labels").exists()
        labels = read_volume(dataset, subject, "labels").data if has_labels else scan.data > 0
        preprocessed = nsaad_bids.detect(get_image_path(dataset, subject)).detection.preprocessed
        scan_to_template = Transform(preprocessed.template_to_scan.affine).inverse
        healthy = HealthyScan(scan, labels, scan_to_template, np.random.default_rng([SEED, index]))
        yield healthy, range(index, case_count, len(subjects))


def build_implants(store: DatasetStore, healthy_dataset: str, case_count: int) -> Path:
    """Return a dataset of real stroke shapes in healthy scans, with `case_count` of each size class."""
    dataset = store.build_directory / f"implants-{healthy_dataset}-{case_count}"
    if not is_complete(dataset):
        shape_directory = store.get_dataset("lesion-shapes")
        for healthy, indices in iter_healthy_scans(store.get_dataset(healthy_dataset), case_count):
            for index in indices:
                for size_class, limits_ml in SIZE_CLASSES_ML.items():
                    shape_paths = sorted(shape_directory.glob(f"{size_class}-*.nii.gz"))[1::2]
                    mask = healthy.fit_stroke_shape(shape_paths, limits_ml)
                    subject = f"sub-{index:02d}{size_class}"
                    write_volume(healthy.insert_lesion(mask, texture_std=TEXTURE_STD), dataset, subject)
                    write_volume(healthy.scan.with_data(mask), dataset, subject, "lesion")
        write_description(dataset)
    return dataset


def build_blind_spots(store: DatasetStore, case_count: int) -> Path:
    """Return a dataset of the lesions that asymmetry alone cannot detect, with `case_count` of each kind."""
    dataset = store.build_directory / f"blind-spots-{case_count}"
    if not is_complete(dataset):
        for healthy, indices in iter_healthy_scans(store.get_dataset("ixi-test"), case_count):
            for index in indices:
                for kind in BLIND_SPOTS:
                    mask, labels = healthy.generate_blind_spot(kind)
                    subject = f"sub-{index:02d}{kind}"
                    write_volume(
                        healthy.insert_lesion(mask, is_hyperintense=kind == "brighter"), dataset, subject
                    )
                    write_volume(healthy.scan.with_data(labels.astype(np.uint8)), dataset, subject, "lesion")
        write_description(dataset)
    return dataset
