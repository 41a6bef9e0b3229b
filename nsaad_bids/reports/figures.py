"""Build the images of one scan's section of the subject page, as JSON data."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Grid, get_bounding_box
from nsaad_bids.preprocessing.atlas import BRAIN_STRUCTURES
from nsaad_bids.reports.display_volume import DisplayVolume, extract_intracranial
from nsaad_bids.reports.scan_images import ScanImages
from nsaad_bids.reports.slices import (
    AXIAL,
    CORONAL,
    SAGITTAL,
    SliceImage,
    blend_colors,
    count_voxels_per_slice,
    encode_image,
    encode_slice,
    extract_slice,
    select_slices,
)

# Further findings are in the table and the viewer.
MAX_GALLERY_COUNT = 6
# Between GM and WM in the atlas, whose WM is near 1.
WM_THRESHOLD = 0.85
# Just off the midline, where the interhemispheric fissure would hide the tissue.
PARASAGITTAL_FRACTION = 0.47
STRUCTURE_COLORS = ((255, 130, 40), (40, 130, 255), (240, 220, 40), (30, 200, 140), (220, 80, 230))


def build_figures(
    display: DisplayVolume, finding_labels: Sequence[int], candidate_labels: Sequence[int]
) -> dict[str, Any]:
    """Return the viewer's volumes, a gallery for each of the strongest findings, and the quality checks."""
    # With no finding, the gallery shows the strongest candidate.
    gallery_labels = finding_labels[:MAX_GALLERY_COUNT] or candidate_labels[:1]
    centers = {label: _find_center(display, label) for label in (*finding_labels, *candidate_labels)}
    start = next(iter(centers.values()), [size // 2 for size in display.grid.shape])
    return {
        "spacing_mm": display.images.intracranial_mask.grid.spacing_mm.tolist(),
        "centers": {str(label): center for label, center in centers.items()},
        "volumes": _encode_volumes(display) | {"start": start},
        "galleries": {str(label): _draw_gallery(display, label) for label in gallery_labels},
        "registration": _draw_registration_check(display.images),
        "hemispheres": _draw_hemisphere_check(display),
        "structure_colors": list(zip(BRAIN_STRUCTURES, STRUCTURE_COLORS, strict=True)),
    }


def serialize_grid(grid: Grid) -> dict[str, Any]:
    """Return the argument of the JavaScript VoxelGrid."""
    return {
        "shape": list(map(int, grid.shape)),
        "affine": grid.affine.tolist(),
        "spacing_mm": grid.spacing_mm.tolist(),
        "voxel_ml": grid.voxel_ml,
    }


def _find_center(display: DisplayVolume, label: int) -> list[int]:
    return [display.find_largest_slice([label], axis) for axis in range(3)]


def _draw_gallery(display: DisplayVolume, label: int) -> dict[str, list[SliceImage]]:
    """Return the same slices of each contrast."""
    slices = [(AXIAL, index) for index in display.select_axial_slices([label], 4)]
    slices += [(axis, display.find_largest_slice([label], axis)) for axis in (CORONAL, SAGITTAL)]
    return {
        contrast: [display.draw_slice(axis, index, [label], contrast) for axis, index in slices]
        for contrast in display.contrasts
    }


def _encode_volumes(display: DisplayVolume) -> dict[str, Any]:
    """Encode each volume as one tall image of its sagittal slices, which the viewer reslices."""

    def encode_volume(data: np.ndarray, image_format: str, **options: int) -> str:
        return encode_image(data.reshape(-1, data.shape[2]), image_format, **options)

    grid, heat_map = display.grid, display.images.heat_map
    mirror = np.diag([-1, 1, 1, 1])
    mirror[0, 3] = grid.shape[0] - 1
    # The viewer reports coordinates in the scan's world space.
    world_affine = display.images.template_to_scan.affine @ grid.affine
    volumes = {
        "grid": serialize_grid(grid) | {"affine": world_affine.tolist()},
        "mirror": mirror.tolist(),
        "contrasts": [
            {"name": name, "source": encode_volume(data, "jpeg", quality=80)}
            for name, data in display.contrasts.items()
        ],
        "labels": base64.b64encode(zlib.compress(display.labels.astype("<u2").tobytes(), 1)).decode(),
    }
    if heat_map and display.heat is not None:
        source = encode_volume(display.heat, "png", compress_level=1)
        volumes["heat_map"] = {"name": heat_map.name, "labels": heat_map.range_labels, "source": source}
    return volumes


def _draw_registration_check(images: ScanImages) -> list[SliceImage]:
    """Draw the template's WM outline over the registered T1w."""
    atlas = images.atlas
    box = get_bounding_box(atlas.brain, 2)
    warped = resample(extract_intracranial(images, "T1w"), atlas.grid.crop(box), images.template_to_scan)
    gray = warped.data.astype(np.uint8)
    masks = {
        "white-matter": (atlas.brain & (atlas.head > WM_THRESHOLD))[box],
        "unexamined": (atlas.brain & ~images.valid_mask)[box],
    }
    return [
        encode_slice(
            extract_slice(gray, axis, index),
            axis,
            {name: extract_slice(mask, axis, index) for name, mask in masks.items()},
        )
        for axis, index in _select_check_slices(atlas.brain[box])
    ]


def _draw_hemisphere_check(display: DisplayVolume) -> list[SliceImage]:
    images, colors = [], np.array([(0, 0, 0), *STRUCTURE_COLORS])
    for axis, index in _select_check_slices(display.structures):
        structures = extract_slice(display.structures, axis, index)
        gray = extract_slice(display.contrasts["T1w"], axis, index)
        images.append(encode_slice(blend_colors(gray, colors[structures], 0.3 * (structures > 0)), axis, {}))
    return images


def _select_check_slices(brain: np.ndarray) -> list[tuple[int, int]]:
    """Return (axis, index) pairs: three axial slices, two coronal and one sagittal."""
    axial, coronal = (select_slices(count_voxels_per_slice(brain, axis), 7) for axis in (AXIAL, CORONAL))
    return [
        *((AXIAL, index) for index in axial[1:6:2]),
        *((CORONAL, index) for index in coronal[2:5:2]),
        (SAGITTAL, int(len(brain) * PARASAGITTAL_FRACTION)),
    ]
