"""Run a detector description: its networks, then its channels, then their maximum as anomaly maps.

The tables in this module implement the keys that `model.description` refers to.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.volume import get_bounding_box
from nsaad_bids.model.description import (
    ChannelDescription,
    DetectorDescription,
    NamedTensors,
    NetworkDescription,
)
from nsaad_bids.model.model import Model
from nsaad_bids.model.serialization import read_tensors
from nsaad_bids.networks.inference import Network
from nsaad_bids.normative.anomaly_maps import AnomalyMaps
from nsaad_bids.normative.features import NormativeModel, compute_one_sided_score
from nsaad_bids.normative.masker import BrainMasker, get_brain_masker
from nsaad_bids.normative.supervoxels import Supervoxels, SupervoxelSvms

PRETRAINED_DIRECTORY = Path(__file__).parents[2] / "data" / "detector"
# The logit of healthy tissue: the zero of a network's channels, and the value outside the valid mask.
BACKGROUND_LOGIT = -5.0
# An SVM margin counts only in a supervoxel whose support channel reaches this z-score.
MIN_SUPPORT_SCORE = 2.5
SVM_KIND = "supervoxel_svm"


@cache
def load_pretrained_detector() -> tuple[DetectorDescription, dict[str, NamedTensors]]:
    """Return the description and the network tensors that new models are trained with."""
    description = json.loads((PRETRAINED_DIRECTORY / "detector.json").read_bytes())
    names = description["networks"]
    return description, {name: read_tensors(PRETRAINED_DIRECTORY / f"{name}.npz") for name in names}


def _compute_compressed_z_score(image: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    return np.arcsinh((image - mean) / np.where(std > 0, std, 1))


# Functions of the image and of the normative mean and standard deviation, which are zero outside the brain.
# The offsets and gains give each feature about unit variance.
INPUT_FEATURES: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "z_score": _compute_compressed_z_score,
    "mirrored_z_score": lambda image, mean, std: flip_left_right(
        _compute_compressed_z_score(image, mean, std)
    ),
    "intensity": lambda image, mean, std: 4 * (image - 0.7) * (std > 0),
    "normative_mean": lambda image, mean, std: 3 * (mean - 0.5) * (std > 0),
}


@dataclass(frozen=True, eq=False)
class VoxelScorer:
    """The networks and the voxel-wise channels of one scan, under one normative model."""

    description: DetectorDescription
    network_tensors: Mapping[str, NamedTensors]
    normative_model: NormativeModel
    masker: BrainMasker
    intensities: np.ndarray
    """A masked vector, NaN outside the scan's valid mask."""

    @cached_property
    def z_scores(self) -> np.ndarray:
        return self.normative_model.compute_z_scores(self.intensities, self.masker)

    @cached_property
    def logits(self) -> dict[str, dict[str, np.ndarray]]:
        """Masked vectors, by network name and output name."""
        logits = {}
        for name, description in self.description["networks"].items():
            tensors = {key: tensor.astype(np.float32) for key, tensor in self.network_tensors[name].items()}
            network = Network(description["graph"], tensors)
            outputs = NETWORK_KINDS[description["kind"]](self, description, network)
            logits[name] = dict(zip(description["outputs"], outputs, strict=True))
        return logits

    @cached_property
    def channels(self) -> dict[str, np.ndarray]:
        """Unscaled masked vectors, by channel name."""
        return {
            channel["name"]: CHANNEL_KINDS[channel["kind"]](self, channel)
            for channel in self.description["channels"]
            if channel["kind"] != SVM_KIND
        }


def _predict_on_atlas_grid(
    scorer: VoxelScorer, description: NetworkDescription, network: Network
) -> np.ndarray:
    """Evaluate a network on the deformably registered scan. Returns shape (output_count, voxel_count)."""
    masker = scorer.masker
    box = get_bounding_box(masker.atlas.brain)
    image = masker.unmask(scorer.intensities)[box]
    mean, std = scorer.normative_model.get_intensity_maps(masker)[:, *box]
    # The network is not exactly mirror-equivariant. Orienting the more abnormal hemisphere first makes it so.
    abnormality = np.nansum((image - mean) ** 4, axis=(1, 2))
    half_width = len(abnormality) // 2
    order = slice(None, None, 1 if abnormality[:half_width].sum() >= abnormality[-half_width:].sum() else -1)
    image = np.where((std > 0) & np.isfinite(image), image, mean)
    features = [INPUT_FEATURES[name](image[order], mean[order], std[order]) for name in description["inputs"]]
    padding = [(0, -size % network.stride) for size in image.shape] + [(0, 0)]
    logits = network.predict(np.pad(np.stack(features, axis=-1), padding))[: len(image)][order]
    masked_logits = logits[np.nonzero(masker.atlas.brain[box])].T
    return np.where(np.isfinite(scorer.intensities), masked_logits, BACKGROUND_LOGIT)


def _compute_z_score_channel(scorer: VoxelScorer, channel: ChannelDescription) -> np.ndarray:
    return compute_one_sided_score(scorer.z_scores, channel["scale"])


def _compute_logit_channel(scorer: VoxelScorer, channel: ChannelDescription) -> np.ndarray:
    logits = scorer.logits[channel["network"]][channel["polarity"]]
    if "max_surface_logit" in channel:
        logits = np.where(scorer.masker.is_deep, logits, np.minimum(logits, channel["max_surface_logit"]))
    return logits - BACKGROUND_LOGIT


NETWORK_KINDS = {"warped_atlas_grid": _predict_on_atlas_grid}
CHANNEL_KINDS = {"z_score": _compute_z_score_channel, "network_logit": _compute_logit_channel}


def get_svm_channel(description: DetectorDescription) -> ChannelDescription:
    """Return the supervoxel channel, of which a description has exactly one."""
    (channel,) = (channel for channel in description["channels"] if channel["kind"] == SVM_KIND)
    return channel


@dataclass(frozen=True, eq=False)
class ChannelStatistics:
    """The summary of a scan from which its score follows, small enough to keep for every control."""

    voxel_maxima: dict[str, float]
    support_maxima: np.ndarray
    """The maximum of the support channel in each supervoxel."""
    histograms: np.ndarray
    weights: np.ndarray
    """Of each supervoxel's margin."""

    @staticmethod
    def from_scorer(scorer: VoxelScorer, supervoxels: Supervoxels) -> ChannelStatistics:
        svm_channel = get_svm_channel(scorer.description)
        support_maxima = supervoxels.compute_maxima(scorer.channels[svm_channel["support_channel"]])
        return ChannelStatistics(
            {name: float(values.max()) for name, values in scorer.channels.items()},
            support_maxima,
            supervoxels.compute_cumulative_histograms(scorer.channels[svm_channel["histogram_channel"]]),
            supervoxels.size_weights * (support_maxima >= MIN_SUPPORT_SCORE),
        )

    def compute_margins(self, svms: SupervoxelSvms) -> np.ndarray:
        """Return the weighted, non-negative margin of each supervoxel, with shape (2, pair_count)."""
        return self.weights * svms.compute_margins(self.histograms).clip(0)

    def compute_channel_maxima(self, description: DetectorDescription, svms: SupervoxelSvms) -> list[float]:
        """Return the unscaled maximum of each channel, in the description's order."""
        maxima = self.voxel_maxima | {get_svm_channel(description)["name"]: self.compute_margins(svms).max()}
        return [maxima[channel["name"]] for channel in description["channels"]]


@dataclass(frozen=True, eq=False)
class Detector:
    """A description with its network tensors and the parameters that were fitted to the controls."""

    description: DetectorDescription
    network_tensors: Mapping[str, NamedTensors]
    normative_model: NormativeModel
    supervoxels: Supervoxels
    svms: SupervoxelSvms
    channel_scales: np.ndarray

    @property
    def masker(self) -> BrainMasker:
        return self.supervoxels.masker

    def compute_anomaly_maps(self, intensities: np.ndarray) -> AnomalyMaps:
        """Return the maximum of the scaled channels of each polarity, for a masked vector of intensities."""
        scorer = VoxelScorer(
            self.description, self.network_tensors, self.normative_model, self.masker, intensities
        )
        statistics = ChannelStatistics.from_scorer(scorer, self.supervoxels)
        margins = statistics.compute_margins(self.svms)
        maps = {polarity: np.zeros_like(intensities) for polarity in ("hypointense", "hyperintense")}
        for channel, scale in zip(self.description["channels"], self.channel_scales, strict=True):
            if channel["kind"] == SVM_KIND:
                # A margin is distributed over its supervoxel in proportion to the support channel.
                margins = margins * scale
                gains = margins / np.maximum(statistics.support_maxima, MIN_SUPPORT_SCORE)
                values = (
                    self.supervoxels.broadcast_values(gains) * scorer.channels[channel["support_channel"]]
                )
            else:
                values = scorer.channels[channel["name"]] * scale
            maps[channel["polarity"]] = np.maximum(maps[channel["polarity"]], values)
        return AnomalyMaps(maps["hypointense"], maps["hyperintense"], scorer.logits, margins.max(axis=0))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fitted parameters under their stored names."""
        return self.normative_model.to_arrays(self.masker) | {
            "supervoxels": self.supervoxels.pair_labels,
            "svm_weights": self.svms.weights,
            "svm_offsets": self.svms.offsets,
            "channel_scales": self.channel_scales,
        }

    @staticmethod
    def from_model(model: Model) -> Detector:
        assert model.detector is not None, "the default method stores a description in every model"
        arrays, masker = model.arrays, get_brain_masker(model.atlas)
        return Detector(
            model.detector,
            model.network_tensors,
            NormativeModel.from_arrays(arrays, masker),
            Supervoxels(np.array(arrays["supervoxels"]), masker),
            SupervoxelSvms(np.array(arrays["svm_weights"]), np.array(arrays["svm_offsets"])),
            np.array(arrays["channel_scales"]),
        )
