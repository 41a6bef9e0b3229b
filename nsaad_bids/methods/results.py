"""The records that every method returns, and the computation of a finding's properties from its mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from nsaad_bids.imaging.laterality import get_laterality
from nsaad_bids.imaging.transforms import sample_volume
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.networks.encoding import Label
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.scan import PreprocessedScan, classify_tissues
from nsaad_bids.preprocessing.spaces import get_template_to_atlas

TISSUE_NAMES = ("CSF", "ventricles", "gray matter", "white matter", "lesion")
# A region is listed if it contains this fraction of the finding. The largest is always listed.
MIN_REGION_FRACTION = 0.05
MAX_LISTED_REGIONS = 6
# A sample of this size determines the side and the regions' fractions of any finding.
MAX_SAMPLE_POINTS = 20_000


@dataclass(frozen=True)
class Finding:
    """One detected lesion. Coordinates are RAS+ millimeters."""

    label: int
    side: str
    """``left``, ``right`` or ``both``."""
    volume_ml: float
    centre_native_mm: tuple[float, ...]
    centre_template_mm: tuple[float, ...]
    regions: tuple[str, ...]
    """The atlas regions that it overlaps, by descending overlap."""
    intensity: str
    """``darker`` or ``brighter`` than normal."""
    score: float | None
    """None for a manual mask."""
    p_value: float | None


@dataclass(frozen=True)
class SupervoxelPair:
    """A supervoxel and its mirror image."""

    label: int
    score: float
    """The margin of its one-class SVM. Higher is more abnormal."""
    abnormal: bool


@dataclass(frozen=True, eq=False)
class Detection:
    """A method's output for one scan. Every volume is on the grid of ``preprocessed.native``."""

    preprocessed: PreprocessedScan
    findings: tuple[Finding, ...]
    """Labeled from 1, by descending score."""
    candidates: tuple[Finding, ...]
    """The highest-scoring subthreshold clusters, for review. Their labels follow the findings'."""
    cluster_labels: Volume
    """uint16: the labels of both the findings and the candidates."""
    anomaly_map: Volume
    """float32. Higher is more abnormal."""
    structures: Volume
    """uint8: see `atlas.BRAIN_STRUCTURES`."""
    pair_labels: Volume | None
    """uint16. None for a method without supervoxels."""
    pairs: tuple[SupervoxelPair, ...]
    score: float | None
    p_value: float | None

    @cached_property
    def tissue_labels(self) -> Volume:
        """uint8: label n is ``TISSUE_NAMES[n - 1]``."""
        labels = classify_tissues(self.preprocessed)
        labels.data[self.mask.data] = Label.LESION
        return labels

    @property
    def labels(self) -> Volume:
        """The labels of the findings, without the candidates."""
        labels = self.cluster_labels.data
        return self.cluster_labels.with_data(labels * (labels <= len(self.findings)))

    @cached_property
    def mask(self) -> Volume:
        return self.cluster_labels.with_data(self.labels.data > 0)

    @property
    def volume_ml(self) -> float:
        return sum(finding.volume_ml for finding in self.findings)

    @property
    def brain_ml(self) -> float:
        return float(np.count_nonzero(self.structures.data) * self.structures.grid.voxel_ml)


def compute_finding_properties(
    labels: Volume,
    scores: Sequence[float | None],
    p_values: Sequence[float | None],
    preprocessed: PreprocessedScan,
    atlas: Atlas,
) -> tuple[Finding, ...]:
    """Return one finding for each label from 1 to ``len(scores)``. No label may be empty."""
    voxels_by_label = ndimage.value_indices(labels.data, ignore_value=0)
    findings = []
    for label, (score, p_value) in enumerate(zip(scores, p_values, strict=True), start=1):
        voxels = np.column_stack(voxels_by_label[label])
        sample = voxels[:: len(voxels) // MAX_SAMPLE_POINTS + 1]
        points_template = preprocessed.template_to_scan.inverse(labels.grid.to_world(sample))
        residuals = preprocessed.native.data[tuple(sample.T)] - sample_volume(
            atlas.to_volume(atlas.head), points_template
        )
        findings.append(
            Finding(
                label=label,
                side=get_laterality(points_template),
                volume_ml=len(voxels) * labels.grid.voxel_ml,
                centre_native_mm=tuple(labels.grid.to_world(voxels.mean(axis=0)).tolist()),
                centre_template_mm=tuple(
                    get_template_to_atlas(atlas).inverse(points_template).mean(axis=0).tolist()
                ),
                regions=get_region_names(points_template, atlas),
                intensity="brighter" if residuals.mean() > 0 else "darker",
                score=score,
                p_value=p_value,
            )
        )
    return tuple(findings)


def get_region_names(points_template: np.ndarray, atlas: Atlas) -> tuple[str, ...]:
    """Return the atlas regions that contain points of shape (n, 3), by descending point count."""
    labels = sample_volume(atlas.to_volume(atlas.regions), points_template, nearest=True)
    counts = np.bincount(labels, minlength=2)[1:]
    largest = np.argsort(-counts, kind="stable")[:MAX_LISTED_REGIONS]
    min_count = max(min(MIN_REGION_FRACTION * len(labels), counts.max()), 1)
    return tuple(atlas.region_names[index] for index in largest if counts[index] >= min_count)
