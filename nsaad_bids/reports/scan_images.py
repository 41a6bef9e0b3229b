"""The volumes that a scan's figures are drawn from, taken from a detection or from the stored outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.derivatives.schema import ScanRecord
from nsaad_bids.errors import DatasetError, ScanRefused
from nsaad_bids.imaging.nifti import SourceImage, read_image
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import Volume, get_bounding_box
from nsaad_bids.methods.registry import METHODS
from nsaad_bids.preprocessing.atlas import Atlas, load_builtin_atlas
lazy from nsaad_bids.imaging.itk import read_transform
lazy from nsaad_bids.methods.results import Detection
lazy from nsaad_bids.model.model import Model

# In a calibrated score a healthy peak is near 1. A fixed range keeps a healthy scan's map faint.
CALIBRATED_SCORE_RANGE = (0.55, 2.0)
# For scores in other units: the percentiles of the positive scores that the colours span.
SCORE_PERCENTILES = (90, 99.9)
# White is this multiple of the brain's 98th percentile, which is WM on a T1w, to leave room for lesions.
WINDOW_PERCENTILE, WINDOW_FACTOR = 98, 1.15


@dataclass(frozen=True, eq=False)
class HeatMap:
    name: str
    volume: Volume
    display_range: tuple[float, float]

    @property
    def range_labels(self) -> list[str]:
        return [f"{value:.3g}" for value in self.display_range]

    @staticmethod
    def from_score(volume: Volume, method: str) -> HeatMap:
        if METHODS[method].has_p_values:
            return HeatMap("Score", volume, CALIBRATED_SCORE_RANGE)
        sample = volume.data[::2, ::2, ::2]
        scores = sample[sample > 0]
        low, high = np.percentile(scores, SCORE_PERCENTILES).tolist() if scores.size else (0, 0)
        return HeatMap("Score", volume, (low, high if high > low else low + 1))


@dataclass(frozen=True, eq=False)
class ScanImages:
    """All volumes but `valid_mask` are on one grid: a box of the scan's own."""

    contrasts: Mapping[str, Volume]
    """The T1w first. They may show the whole head."""
    intracranial_mask: Volume
    structures: Volume
    labels: Volume
    """The findings and the candidates."""
    heat_map: HeatMap | None
    template_to_scan: Transform
    valid_mask: np.ndarray
    """On the atlas's grid: the brain voxels that were examined."""
    atlas: Atlas

    @staticmethod
    def from_detection(detection: Detection, model: Model) -> ScanImages:
        preprocessed = detection.preprocessed
        return ScanImages(
            contrasts={"T1w": preprocessed.native, **preprocessed.contrasts},
            intracranial_mask=preprocessed.intracranial_mask,
            structures=detection.structures,
            labels=detection.cluster_labels,
            heat_map=HeatMap.from_score(detection.anomaly_map, model.config.method),
            template_to_scan=preprocessed.template_to_scan,
            valid_mask=preprocessed.valid_mask,
            atlas=model.atlas,
        )


def compute_window(brain_intensities: np.ndarray) -> tuple[float, float]:
    """Return the intensities that are displayed as black and as white."""
    finite = brain_intensities[np.isfinite(brain_intensities)]
    low, high = np.percentile(finite, (0.5, WINDOW_PERCENTILE)).tolist() if finite.size else (0, 0)
    low = min(low, 0)
    return low, low + (WINDOW_FACTOR * (high - low) or 1)


@dataclass(frozen=True, eq=False)
class StoredImages:
    """Reads a finished scan's input and outputs, in RAS order. Raises `DatasetError` if one is unreadable."""

    paths: DerivativePaths
    record: ScanRecord

    @cached_property
    def mask_image(self) -> SourceImage:
        return _read_image(self.paths.mask)

    @cached_property
    def template_to_scan(self) -> Transform:
        path = self.paths.get_transform_path("T1w", self.record.template)
        try:
            return read_transform(path)
        except RuntimeError as error:
            raise DatasetError(f"{path.name} is missing or damaged") from error

    def get_contrast_paths(self) -> dict[str, Path]:
        registered = {
            name: self.paths.get_native_path(f"desc-preproc_{name}.nii.gz") for name in ("FLAIR", "T2w")
        }
        return {"T1w": self.paths.scan.path} | {
            name: path for name, path in registered.items() if path.exists()
        }

    def read_contrast(self, name: str) -> Volume:
        return _read_image(self.get_contrast_paths()[name]).volume

    def read_labels(self) -> Volume:
        """Return the uint16 labels of the findings and the candidates."""
        labels = _read_image(self.paths.labels).volume
        if self.paths.candidates.exists():
            candidates = _read_image(self.paths.candidates).volume.data
            np.copyto(labels.data, candidates, where=labels.data == 0)
        return labels.with_data(labels.data.astype(np.uint16))

    def read_heat_map(self) -> HeatMap | None:
        if (path := self.paths.get_native_path("desc-anomaly_score.nii.gz")).exists() and self.record.method:
            return HeatMap.from_score(_read_image(path).volume, self.record.method)
        return None

    def read_scan_images(self) -> ScanImages:
        atlas = load_builtin_atlas()
        structures = _read_image(self.paths.get_native_path("desc-parts_dseg.nii.gz")).volume
        # Release 0.1 wrote neither an intracranial nor a coverage mask.
        intracranial_path = self.paths.get_native_path("desc-intracranial_mask.nii.gz")
        intracranial = _read_image(intracranial_path).volume if intracranial_path.exists() else structures
        coverage_path = self.paths.get_template_path(self.record.template, "desc-coverage_mask.nii.gz")
        valid_mask = atlas.brain
        if coverage_path.exists():
            valid_mask = resample(_read_image(coverage_path).volume, atlas.grid).data > 0
        contrasts = {name: self.read_contrast(name) for name in self.get_contrast_paths()}
        if not contrasts["T1w"].grid.matches(structures.grid):
            raise DatasetError(f"{self.paths.scan.path.name} is no longer on the grid of its outputs")
        box, heat_map = get_bounding_box(intracranial.data > 0, 1), self.read_heat_map()
        return ScanImages(
            contrasts={name: volume.crop(box) for name, volume in contrasts.items()},
            intracranial_mask=intracranial.with_data(intracranial.data > 0).crop(box),
            structures=structures.with_data(structures.data.astype(np.uint8)).crop(box),
            labels=self.read_labels().crop(box),
            heat_map=heat_map and replace(heat_map, volume=heat_map.volume.crop(box)),
            template_to_scan=self.template_to_scan,
            valid_mask=valid_mask,
            atlas=atlas,
        )


def _read_image(path: Path) -> SourceImage:
    try:
        return read_image(path, check_handedness=False)
    except ScanRefused as error:
        raise DatasetError(f"{path.name}: {error}") from error
