"""CPU inference of a network graph, through BLAS.

Every operation works one x plane at a time. A plane fits the cache, and its sums do not depend on the
number of threads.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nsaad_bids.imaging.threads import jit_kernel, run_in_chunks
from nsaad_bids.networks.graph import Graph, depth_to_space, evaluate_graph, get_stride, space_to_depth

NETWORK_DIRECTORY = Path(__file__).parents[1] / "data" / "networks"


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    tensors: Mapping[str, np.ndarray]

    @property
    def stride(self) -> int:
        return get_stride(self.graph)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Map inputs of shape (x, y, z, channels), each side a multiple of ``stride``, to float32 outputs."""
        tensors = {name: tensor.astype(np.float32) for name, tensor in self.tensors.items()}
        outputs: np.ndarray = evaluate_graph(self.graph, tensors, np.asarray(inputs, np.float32), _BACKEND)
        return outputs


def read_network(path: Path) -> Network:
    """Read a graph and its tensors from the trainer's .npz file."""
    with np.load(path) as archive:
        tensors = dict(archive)
    return Network(json.loads(tensors.pop("graph").item()), tensors)


@cache
def load_pretrained_network(name: str) -> Network:
    return read_network(NETWORK_DIRECTORY / f"{name}.npz")


def _map_planes(shape: tuple[int, ...], compute_plane: Callable[[int, np.ndarray], object]) -> np.ndarray:
    out = np.empty(shape, np.float32)
    _for_each_plane(len(out), lambda x: compute_plane(x, out[x]))
    return out


def _for_each_plane(plane_count: int, process_plane: Callable[[int], object]) -> None:
    def process_chunk(start: int, stop: int) -> None:
        for x in range(start, stop):
            process_plane(x)

    run_in_chunks(process_chunk, plane_count)


@jit_kernel
def _gather_neighbors(plane: np.ndarray, columns: np.ndarray) -> None:
    """im2col of a (y, z, channels) plane. Entries beyond its edge are never written, and stay zero."""
    size_y, size_z, channel_count = plane.shape
    source = plane.reshape(size_y, -1)
    for y in range(size_y):
        for z in range(size_z):
            first, last = max(z - 1, 0), min(z + 2, size_z)
            for other_y in range(max(y - 1, 0), min(y + 2, size_y)):
                values = source[other_y, first * channel_count : last * channel_count]
                target = columns[y * size_z + z, (3 * (other_y - y + 1) + first - z + 1) * channel_count :]
                for index in range(len(values)):
                    target[index] = values[index]


@jit_kernel
def _accumulate_tap(products: np.ndarray, tap: int, out: np.ndarray) -> None:
    channel_count = out.shape[1]
    for row in range(len(out)):
        values, target = products[row, tap * channel_count :], out[row]
        for channel in range(channel_count):
            target[channel] += values[channel]


def apply_conv3d(maps: np.ndarray, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Apply a zero-padded 3 x 3 x 3 convolution to maps of shape (x, y, z, channels).

    Each plane's in-plane neighbors are multiplied by all three x taps at once, which copies a third of what
    a full im2col does.
    """
    size_x, size_y, size_z, channel_count = maps.shape
    maps, taps = np.ascontiguousarray(maps), np.hstack(np.split(matrix, 3))
    out = np.empty((size_x, size_y * size_z, len(bias)), np.float32)

    def convolve_planes(start: int, stop: int) -> None:
        columns = np.zeros((size_y * size_z, 9 * channel_count), np.float32)
        products = np.empty((len(columns), taps.shape[1]), np.float32)
        out[start:stop] = np.tile(bias, (len(columns), 1))
        for x in range(max(start - 1, 0), min(stop + 1, size_x)):
            _gather_neighbors(maps[x], columns)
            np.matmul(columns, taps, products)
            for target_x in range(max(x - 1, start), min(x + 2, stop)):
                _accumulate_tap(products, x - target_x + 1, out[target_x])

    run_in_chunks(convolve_planes, size_x)
    return out.reshape(size_x, size_y, size_z, -1)


def apply_linear(maps: np.ndarray, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    biases = np.tile(bias, (maps.shape[1] * maps.shape[2], 1))

    def multiply_plane(x: int, plane: np.ndarray) -> None:
        rows = plane.reshape(biases.shape)
        np.matmul(maps[x].reshape(-1, len(matrix)), matrix, rows)
        rows += biases

    return _map_planes((*maps.shape[:3], len(bias)), multiply_plane)


def _apply_relu(maps: np.ndarray) -> np.ndarray:
    _for_each_plane(len(maps), lambda x: np.maximum(maps[x], 0, out=maps[x]))
    return maps


def _add_maps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    _for_each_plane(len(first), lambda x: np.add(first[x], second[x], out=second[x]))
    return second


def _merge_blocks(maps: np.ndarray) -> np.ndarray:
    shape = (*(size // 2 for size in maps.shape[:3]), 8 * maps.shape[3])
    return _map_planes(shape, lambda x, plane: np.copyto(plane, space_to_depth(maps[2 * x : 2 * x + 2])[0]))


def _split_blocks(maps: np.ndarray) -> np.ndarray:
    size_x, size_y, size_z, channel_count = maps.shape
    shape = (size_x, 2, 2 * size_y, 2 * size_z, channel_count // 8)
    pairs = _map_planes(shape, lambda x, planes: np.copyto(planes, depth_to_space(maps[x : x + 1])))
    return pairs.reshape(2 * size_x, *shape[2:])


_BACKEND: dict[str, Callable[..., Any]] = {
    "conv": apply_conv3d,
    "linear": apply_linear,
    "relu": _apply_relu,
    "add": _add_maps,
    "space_to_depth": _merge_blocks,
    "depth_to_space": _split_blocks,
}
