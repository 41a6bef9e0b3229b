"""Anomaly maps of one scan, and their connected clusters."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from nsaad_bids.normative.masker import BrainMasker

# The cluster-forming threshold, in the units of `AnomalyMaps`.
CLUSTER_FORMING_THRESHOLD = 0.6


@dataclass(frozen=True, eq=False)
class AnomalyMaps:
    """Non-negative masked vectors, scaled so that a healthy scan's maximum is about 1."""

    hypointense: np.ndarray
    hyperintense: np.ndarray
    logits: dict[str, dict[str, np.ndarray]]
    """The unscaled outputs, by network name and output name."""
    pair_margins: np.ndarray
    """For each supervoxel pair, the higher of its two scaled SVM margins."""

    @property
    def combined(self) -> np.ndarray:
        return np.maximum(self.hypointense, self.hyperintense)


@dataclass(frozen=True, eq=False)
class Cluster:
    """A 6-connected component of one thresholded anomaly map."""

    score: float
    """The maximum of `values`."""
    is_hyperintense: bool
    voxels: np.ndarray
    """Indices on the atlas grid, with shape (n, 3)."""
    values: np.ndarray
    """The anomaly map at `voxels`."""


def extract_clusters(
    maps: AnomalyMaps, masker: BrainMasker, score_threshold: float, max_subthreshold_count: int
) -> list[Cluster]:
    """Return the clusters above `score_threshold` and `max_subthreshold_count` more, highest score first."""
    clusters = []
    for is_hyperintense, vector in ((False, maps.hypointense), (True, maps.hyperintense)):
        anomaly_map = masker.unmask(vector)
        labels = ndimage.label(anomaly_map > min(CLUSTER_FORMING_THRESHOLD, score_threshold))[0]
        for indices in ndimage.value_indices(labels, ignore_value=0).values():
            values = anomaly_map[indices]
            clusters.append(Cluster(float(values.max()), is_hyperintense, np.column_stack(indices), values))
    clusters.sort(key=lambda cluster: -cluster.score)
    return clusters[: sum(cluster.score > score_threshold for cluster in clusters) + max_subthreshold_count]


def scatter_to_volume(voxels: np.ndarray, values: np.ndarray | bool, masker: BrainMasker) -> np.ndarray:
    """Return an array on the atlas grid with `values` at `voxels`, of shape (n, 3), and zero elsewhere."""
    data = np.zeros(masker.atlas.brain.shape, np.result_type(values))
    data[tuple(voxels.T)] = values
    return data
