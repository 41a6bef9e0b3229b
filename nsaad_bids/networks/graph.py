"""Network graphs as JSON-compatible data, shared by CPU inference and the PyTorch trainer.

A graph is a list of nodes in topological order; the last node is the output. Feature maps have shape
(..., x, y, z, channels). A ``conv`` (3 x 3 x 3) or ``linear`` node owns the tensors ``<name>``, a matrix of
shape (inputs, outputs), and ``<name>_bias``. ``relu`` and ``add`` may overwrite their last input, so no other
node may read it. The trainer imports this module under Python 3.12.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

INPUT = "input"
KERNEL_VOXELS = 27
BLOCK_VOXELS = 8


class Node(TypedDict):
    name: str
    op: str
    """``conv``, ``linear``, ``relu``, ``add``, ``space_to_depth`` or ``depth_to_space``."""
    inputs: list[str]
    shape: NotRequired[list[int]]
    """Of the weight matrix."""


Graph = list[Node]


class GraphBuilder:
    """Appends nodes and tracks their channel counts. Each method returns the new node's name."""

    def __init__(self, input_channels: int) -> None:
        self.nodes: Graph = []
        self._channels = {INPUT: input_channels}

    def add_layer(self, op: str, name: str, source: str, channels: int) -> str:
        rows = self._channels[source] * (KERNEL_VOXELS if op == "conv" else 1)
        self.nodes.append({"name": name, "op": op, "inputs": [source], "shape": [rows, channels]})
        self._channels[name] = channels
        return name

    def add_op(self, op: str, *sources: str) -> str:
        name, channels = f"{op}_{len(self.nodes)}", self._channels[sources[0]]
        self.nodes.append({"name": name, "op": op, "inputs": list(sources)})
        resized = {"space_to_depth": channels * BLOCK_VOXELS, "depth_to_space": channels // BLOCK_VOXELS}
        self._channels[name] = resized.get(op, channels)
        return name

    def add_residual_block(self, name: str, source: str) -> str:
        convolution = self.add_layer("conv", name, source, self._channels[source])
        return self.add_op("add", source, self.add_op("relu", convolution))

    def add_downsampling(self, name: str, source: str, channels: int) -> str:
        return self.add_layer("linear", name, self.add_op("space_to_depth", source), channels)

    def add_upsampling(self, name: str, source: str, skip: str) -> str:
        blocks = self.add_layer("linear", name, source, BLOCK_VOXELS * self._channels[skip])
        return self.add_op("add", skip, self.add_op("depth_to_space", blocks))

    def add_head(self, source: str, input_blocks: str, hidden_channels: int, output_channels: int) -> str:
        """Sub-voxel outputs on the input grid, from half-resolution features and the input itself."""
        upsampled = self.add_layer("linear", "up_full", source, BLOCK_VOXELS * hidden_channels)
        skip = self.add_layer("linear", "skip", input_blocks, BLOCK_VOXELS * hidden_channels)
        hidden = self.add_op("relu", self.add_op("add", upsampled, skip))
        return self.add_op(
            "depth_to_space", self.add_layer("linear", "head", hidden, BLOCK_VOXELS * output_channels)
        )


def build_unet(
    input_channels: int, output_channels: int, levels: Sequence[tuple[int, int, int]], head_channels: int
) -> Graph:
    """Build a residual U-Net whose convolutions start at half the input resolution.

    Parameters
    ----------
    levels
        Fine to coarse: the channel count, and the numbers of encoder and decoder residual blocks.
    head_channels
        Hidden channels for each voxel of the input grid.
    """
    builder = GraphBuilder(input_channels)
    input_blocks = builder.add_op("space_to_depth", INPUT)
    maps = builder.add_layer("linear", "stem", input_blocks, levels[0][0])
    skips = []
    for level, (channels, encoder_count, _) in enumerate(levels):
        if level:
            maps = builder.add_downsampling(f"down_{level}", maps, channels)
        for index in range(encoder_count):
            maps = builder.add_residual_block(f"encoder_{level}_{index}", maps)
        skips.append(maps)
    for level in reversed(range(len(levels) - 1)):
        maps = builder.add_upsampling(f"up_{level}", maps, skips[level])
        for index in range(levels[level][2]):
            maps = builder.add_residual_block(f"decoder_{level}_{index}", maps)
    builder.add_head(maps, input_blocks, head_channels, output_channels)
    return builder.nodes


def get_stride(graph: Graph) -> int:
    """Return the number that each side of the input must be a multiple of."""
    return int(2 ** sum(node["op"] == "space_to_depth" for node in graph))


def space_to_depth(maps: Any) -> Any:
    """Merge each 2 x 2 x 2 block into one voxel. Takes numpy arrays and torch tensors."""
    *batch, x, y, z, _ = maps.shape
    blocks = maps.reshape(*batch, x // 2, 2, y // 2, 2, z // 2, -1)
    return (
        blocks.swapaxes(-5, -4).swapaxes(-3, -2).swapaxes(-4, -3).reshape(*batch, x // 2, y // 2, z // 2, -1)
    )


def depth_to_space(maps: Any) -> Any:
    *batch, x, y, z, _ = maps.shape
    blocks = maps.reshape(*batch, x, y, z, 2, 2, -1).swapaxes(-4, -3).swapaxes(-3, -2).swapaxes(-5, -4)
    return blocks.reshape(*batch, 2 * x, 2 * y, 2 * z, -1)


def evaluate_graph(
    graph: Graph, tensors: Mapping[str, Any], inputs: Any, backend: Mapping[str, Callable[..., Any]]
) -> Any:
    """Run the forward pass. ``backend`` implements ``conv``, ``linear``, ``relu`` and ``add``."""
    ops = {"space_to_depth": space_to_depth, "depth_to_space": depth_to_space, **backend}
    last_use = {source: node["name"] for node in graph for source in node["inputs"]}
    values = {INPUT: inputs}
    for node in graph:
        name = node["name"]
        parameters = (tensors[name], tensors[f"{name}_bias"]) if "shape" in node else ()
        values[name] = ops[node["op"]](*(values[source] for source in node["inputs"]), *parameters)
        for source in node["inputs"]:
            if last_use[source] == name:
                del values[source]
    return values[graph[-1]["name"]]
