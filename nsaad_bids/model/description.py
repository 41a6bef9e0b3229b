"""The description of a detector: its networks, its score channels and its segmenter, as JSON data.

A model stores this description beside the tensors and the calibration that belong to it. Each ``kind`` and
each input feature is a key of a table in `methods.calibrated`. The behavior behind a released key never
changes; new behavior gets a new key.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

from nsaad_bids.networks.graph import Graph

if TYPE_CHECKING:
    import numpy as np

type Polarity = Literal["hypointense", "hyperintense"]
type NamedTensors = Mapping[str, np.ndarray]


class NetworkDescription(TypedDict):
    kind: str
    """The space and the procedure in which the network is evaluated."""
    inputs: list[str]
    """The feature of each input channel."""
    outputs: list[str]
    """The name of each output channel."""
    graph: Graph


class ChannelDescription(TypedDict):
    """A score map. A scan's score is the maximum of its scaled channels."""

    name: str
    kind: str
    polarity: Polarity
    weight: float
    """The channel's relative part of the family-wise error rate."""
    scale: NotRequired[str]
    """For ``z_score``: the smoothing scale, ``fine`` or ``medium``."""
    network: NotRequired[str]
    """For ``network_logit``: the network, whose output named by `polarity` is used."""
    max_surface_logit: NotRequired[float]
    """For ``network_logit``: an upper limit near the brain surface, where fat and vessels are bright."""
    histogram_channel: NotRequired[str]
    """For ``supervoxel_svm``: the channel whose histograms the SVMs classify."""
    support_channel: NotRequired[str]
    """For ``supervoxel_svm``: the channel that gates a margin and distributes it over the supervoxel."""


class SegmenterDescription(TypedDict):
    kind: str
    network: str
    """The network whose logits locate the lesion boundary."""


class DetectorDescription(TypedDict):
    networks: dict[str, NetworkDescription]
    channels: list[ChannelDescription]
    """In the order of the array ``channel_scales``."""
    segmenter: SegmenterDescription
