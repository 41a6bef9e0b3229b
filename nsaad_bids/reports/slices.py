"""Encode slices as small images, with vector outlines that stay sharp and can be hidden.

Arrays are in RAS order. The subject's left is drawn on the left.
"""

import base64
import io
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import numpy as np
from PIL import Image

from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Grid, Volume, build_translation, get_bounding_box
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.reports.rendering import build_heat_colors

SAGITTAL, CORONAL, AXIAL = range(3)
EDGE_LABELS = {SAGITTAL: "PA", CORONAL: "LR", AXIAL: "LR"}
# The atlas's WM is near 1. This leaves a margin for brighter voxels.
ATLAS_MAX_INTENSITY = 1.25
# The z coordinates of the axial slices that show a template-space map.
MAP_SLICES_MM = (-36, -20, -6, 6, 18, 30, 42, 56)


class SliceImage(TypedDict):
    """The keys are stored in the figures and digest files."""

    source: str
    """A data URL."""
    width: int
    height: int
    ends: str
    """The anatomical labels of the left and the right edge."""
    outlines: dict[str, str]
    """SVG paths, by the label or name of the region that each encloses."""


def extract_slice(data: np.ndarray, axis: int, index: int) -> np.ndarray:
    """Return one slice in image order: the first row is the anterior or superior one."""
    return np.moveaxis(data, axis, 0)[index].swapaxes(0, 1)[::-1]


def scale_to_uint8(values: np.ndarray, min_value: float, max_value: float) -> np.ndarray:
    """Map `min_value` to 0 and `max_value` to 255, with clipping. NaN becomes 0."""
    scaled = np.subtract(values, min_value, dtype=np.float32)
    scaled *= 255 / (max_value - min_value)
    return np.minimum(np.fmax(scaled, 0, out=scaled), 255, out=scaled).astype(np.uint8)


def blend_colors(gray: np.ndarray, colors: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    opacity = opacity[..., None]
    return (gray[..., None] * (1 - opacity) + colors * opacity).astype(np.uint8)


def encode_image(pixels: np.ndarray, image_format: str, **options: Any) -> str:
    """Return a data URL. `options` go to Pillow's encoder."""
    file = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(file, image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"


def encode_slice(
    pixels: np.ndarray, axis: int, masks: Mapping[str, np.ndarray], quality: int = 80
) -> SliceImage:
    return SliceImage(
        source=encode_image(pixels, "webp", quality=quality, method=1),
        width=pixels.shape[1],
        height=pixels.shape[0],
        ends=EDGE_LABELS[axis],
        outlines={name: trace_outline(mask) for name, mask in masks.items() if mask.any()},
    )


def trace_outline(mask: np.ndarray) -> str:
    """Return an SVG path along the pixel edges that bound a 2D boolean mask (crack following)."""
    padded = np.pad(mask, 1)
    edges_by_start: dict[tuple[int, int], list[tuple[int, int]]] = {}
    # Each edge is directed with the mask on its right, so the edges join into closed loops.
    for neighbor, corner, direction in (
        (padded[:-2, 1:-1], (0, 0), (1, 0)),
        (padded[1:-1, 2:], (1, 0), (0, 1)),
        (padded[2:, 1:-1], (1, 1), (-1, 0)),
        (padded[1:-1, :-2], (0, 1), (0, -1)),
    ):
        for y, x in np.argwhere(mask & ~neighbor).tolist():
            edges_by_start.setdefault((x + corner[0], y + corner[1]), []).append(direction)
    commands = []
    for (x, y), unused_edges in edges_by_start.items():
        if unused_edges:
            commands.append(f"M{x} {y}")
        while directions := edges_by_start[x, y]:
            direction, length = directions[-1], 0
            while direction in edges_by_start[x, y]:
                edges_by_start[x, y].remove(direction)
                x, y, length = x + direction[0], y + direction[1], length + 1
            commands.append(f"{'h' if direction[0] else 'v'}{length * sum(direction)}")
    return "".join(commands)


def count_voxels_per_slice(mask: np.ndarray, axis: int) -> np.ndarray:
    return np.count_nonzero(mask, axis=tuple(other for other in range(3) if other != axis))


def select_slices(voxel_counts: np.ndarray, slice_count: int) -> list[int]:
    """Return up to `slice_count` indices of nonempty slices, more densely where `voxel_counts` is high."""
    cumulative = np.cumsum(np.sqrt(voxel_counts))
    targets = (np.arange(slice_count) + 0.5) / slice_count * cumulative[-1]
    return np.unique(np.searchsorted(cumulative, targets)).tolist()


def draw_heat_map(values: Volume, max_value: float, atlas: Atlas) -> list[tuple[int, SliceImage]]:
    """Return (z in mm, image) pairs of a template-space map over the atlas. Zero is transparent."""
    images, colors = [], np.array(build_heat_colors())
    for z_mm, grid, gray in _iter_atlas_slices(atlas):
        plane = extract_slice(resample(values, grid).data, AXIAL, 0)
        pixels = blend_colors(gray, colors[scale_to_uint8(plane, 0, max_value)], 0.85 * (plane > 0))
        images.append((z_mm, encode_slice(pixels, AXIAL, {}, quality=90)))
    return images


def draw_label_map(labels: Volume, atlas: Atlas) -> list[tuple[int, SliceImage]]:
    """Return (z in mm, image) pairs of template-space labels, in arbitrary colours, over the atlas."""
    images, colors = [], np.random.default_rng(0).integers(40, 256, (int(labels.data.max()) + 1, 3))
    for z_mm, grid, gray in _iter_atlas_slices(atlas):
        plane = extract_slice(resample(labels, grid, nearest=True).data, AXIAL, 0)
        pixels = blend_colors(gray, colors[plane], 0.5 * (plane > 0))
        images.append((z_mm, encode_slice(pixels, AXIAL, {}, quality=90)))
    return images


def _iter_atlas_slices(atlas: Atlas) -> Iterator[tuple[int, Grid, np.ndarray]]:
    low, high = atlas.grid.crop(get_bounding_box(atlas.brain, 2)).get_corners_mm()[[0, -1]]
    width, depth, _ = (high - low + 1).astype(int).tolist()
    brain = atlas.to_volume(atlas.head * atlas.brain)
    for z_mm in MAP_SLICES_MM:
        grid = Grid((width, depth, 1), build_translation((*low[:2], z_mm)))
        plane = extract_slice(resample(brain, grid).data, AXIAL, 0)
        yield z_mm, grid, scale_to_uint8(plane, 0, ATLAS_MAX_INTENSITY)
