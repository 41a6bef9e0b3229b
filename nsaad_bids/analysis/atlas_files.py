"""Read atlases as they are published: label maps, probability maps and 4D stacks, on any grid."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import nibabel as nb
import numpy as np
from isal import igzip
from nibabel import orientations
from nibabel.arrayproxy import ArrayProxy

from nsaad_bids.analysis.lesion_load import RegionAtlas
from nsaad_bids.analysis.output_spaces import OutputSpace, load_standard_space
from nsaad_bids.analysis.region_names import find_label_table, get_image_stem, read_region_names
from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.errors import DatasetError, OptionError, ScanFailed, ScanRefused
from nsaad_bids.imaging.nifti import DECODING_ERRORS, MAX_VOXELS, read_image
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Grid, Volume, get_bounding_box

logger = logging.getLogger(__name__)

# Over twice the size of the largest atlases in use. An image with more values is not an atlas.
MAX_REGION_COUNT = 2500
# A label that was stored with a scale factor is this close to an integer.
INTEGER_TOLERANCE = 0.01
# Probabilities are published as fractions, percentages or bytes.
PROBABILITY_SCALES = (1.0, 100.0, 255.0)
# Most neighbours of a labelled voxel share its label, but a probability map's level sets are thin shells.
MIN_LABEL_COHESION = 0.5
# A probability map of few subjects has thick shells, but each one borders only the next level.
MAX_CONSECUTIVE_FRACTION = 0.8
# With fewer levels than this, any label map has only consecutive borders.
MIN_GRADED_LEVEL_COUNT = 4
READ_ERRORS = (OSError, *DECODING_ERRORS)
SYMMETRIC_SPACES = re.compile(r"MNI152NLin2009[abc]Sym")
"""The releases of the symmetric template, which differ only in their sampling."""


def get_entity(path: Path, key: str) -> str | None:
    match = re.search(rf"(?:^|_){key}-([a-zA-Z0-9]+)", path.name)
    return match[1] if match else None


def get_file_label(path: Path, key: str) -> str:
    """Return a BIDS label for a file: its entity ``key``, or else the letters and digits of its name."""
    return get_entity(path, key) or re.sub(r"[^a-zA-Z0-9]", "", get_image_stem(path)) or "custom"


def select_atlas_space(
    path: Path, fallback_name: str | None, default: OutputSpace, spaces: Mapping[str, OutputSpace]
) -> OutputSpace:
    """Return the space that an atlas's entities name, else ``fallback_name``'s, else ``default``.

    ``spaces`` holds the spaces that are available besides the standard ones, by name.
    """
    entity = get_entity(path, "space") or get_entity(path, "tpl")
    name = entity or fallback_name
    if name is None:
        return default
    if name in spaces:
        return spaces[name]
    if name in STANDARD_SPACES:
        return load_standard_space(name)
    symmetric_spaces = [space for key, space in spaces.items() if SYMMETRIC_SPACES.fullmatch(key)]
    if symmetric_spaces and SYMMETRIC_SPACES.fullmatch(name):
        return symmetric_spaces[0]
    if entity and next(_read_volumes(path)).grid.matches(default.grid):
        logger.warning(
            "%s names the space %s, but has the grid of %s and is used there.", path, name, default.name
        )
        return default
    raise (DatasetError if entity else OptionError)(
        f"{path} is in the space {name}, which is not one of {', '.join([*spaces, *STANDARD_SPACES])}. "
        f"Give its template as --output-template, under a name that starts with tpl-{name}_."
    )


def read_atlas(path: Path, space: OutputSpace) -> RegionAtlas:
    """Read an atlas whose world coordinates are those of ``space``, and resample it onto that grid.

    A 4D image has one region in each volume. A 3D image is a label map or one region's probability map.
    Labels are resampled by nearest neighbour and probabilities linearly. Raises DatasetError.
    """
    table_path = find_label_table(path)
    names = read_region_names(table_path) if table_path else {}
    volumes = _read_volumes(path)
    first = next(volumes)
    regions = [_resample_weights(volume, space.grid, path) for volume in volumes]
    if not regions and _is_label_map(first.data, path, names):
        atlas, kind = _build_label_atlas(first, space, names, path), "a label map"
    else:
        regions.insert(0, _resample_weights(first, space.grid, path))
        scale = _get_probability_scale(max(peak for _, _, peak in regions), path)
        atlas = RegionAtlas.from_weights(
            space,
            _get_volume_names(names, len(regions), path),
            [(voxels, weights / np.float32(scale)) for voxels, weights, _ in regions],
        )
        kind = f"probabilities from 0 to {scale:g}"
    if not len(atlas.voxels):
        raise DatasetError(
            f"{path} has no region inside the grid of {space.name}: check its space and affine"
        )
    logger.info("Read %s as %s in %s. Regions: %d.", path.name, kind, space.name, len(atlas.names))
    return atlas


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (ScanRefused, ScanFailed) as error:
        raise DatasetError(f"{path}: {error}") from error
    except READ_ERRORS as error:
        raise DatasetError(f"{path}: the file is truncated or damaged") from error


def _open_stack(path: Path) -> nb.Nifti1Image | None:
    """Return a 4D image unread. Return None for any other file, which ``read_image`` reads or explains."""
    try:
        image = nb.load(path)
    except READ_ERRORS:
        return None
    return image if isinstance(image, nb.Nifti1Image) and image.ndim == 4 and image.shape[3] > 1 else None


def _read_volumes(path: Path) -> Iterator[Volume]:
    """Yield each volume, the first whole and in RAS order. A stack can exceed 1 GB, so it is streamed."""
    with _translate_read_errors(path):
        stack = _open_stack(path)
        if stack is None:
            volume = read_image(path).volume
            yield volume.with_data(np.nan_to_num(volume.data))
            return
        *shape, volume_count = map(int, stack.shape)
        if volume_count > MAX_REGION_COUNT or np.prod(shape, dtype=float) > MAX_VOXELS:
            raise DatasetError(
                f"{path} has the shape {stack.shape}, over {MAX_REGION_COUNT} volumes or 2^29 voxels"
            )
        proxy = stack.dataobj
        assert isinstance(proxy, ArrayProxy)
        with (igzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            stream = ArrayProxy(
                file, (proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter), mmap=False
            )
            first = read_image(
                type(stack)(stream[..., 0], stack.header.get_best_affine(), stack.header.copy())
            )
            yield first.volume.with_data(np.nan_to_num(first.volume.data))
            affine = first.volume.affine @ np.linalg.inv(orientations.inv_ornt_aff(first.orientation, shape))
            for index in range(1, volume_count):
                yield Volume(stream[..., index], affine)


def _is_label_map(data: np.ndarray, path: Path, names: Mapping[int, str]) -> bool:
    """Decide by the BIDS suffix, then by a table that names every value, then by the values."""
    stem = get_image_stem(path)
    if stem.endswith("_probseg"):
        return False
    if stem.endswith("_dseg"):
        return True
    if not _is_integer(data):
        return False
    data = np.rint(data)
    return set(np.unique(data[data != 0]).tolist()) <= names.keys() or not _is_graded(data)


def _is_integer(data: np.ndarray) -> bool:
    return bool(np.abs(data - np.rint(data)).max() <= INTEGER_TOLERANCE and np.rint(data).any())


def _is_graded(data: np.ndarray) -> bool:
    """Return whether an integer image has the nested level sets of a probability map."""
    data = data[get_bounding_box(data != 0, 1)]
    values = np.union1d(data[data != 0], [0])
    if len(values) <= MIN_GRADED_LEVEL_COUNT:
        return False
    ranks = np.searchsorted(values, data).astype(np.int32)
    same_counts, pair_counts = np.zeros((2, len(values)))
    consecutive_count = border_count = 0
    for axis in range(3):
        lower, upper = np.moveaxis(ranks, axis, 0)[:-1], np.moveaxis(ranks, axis, 0)[1:]
        inside = (lower > 0) & (upper > 0)
        pair_counts += np.bincount(lower[inside], minlength=len(values))
        same_counts += np.bincount(lower[inside & (lower == upper)], minlength=len(values))
        consecutive_count += int(np.count_nonzero(np.abs(lower - upper) == 1))
        border_count += int(np.count_nonzero(lower != upper))
    # A region without neighbours, such as a single voxel, is no shell.
    cohesion = np.median(np.where(pair_counts > 0, same_counts / np.maximum(pair_counts, 1), 1)[1:])
    return bool(cohesion < MIN_LABEL_COHESION or consecutive_count > MAX_CONSECUTIVE_FRACTION * border_count)


def _build_label_atlas(
    volume: Volume, space: OutputSpace, names: Mapping[int, str], path: Path
) -> RegionAtlas:
    data = np.rint(volume.data)
    values = np.unique(data[data != 0])
    if not _is_integer(volume.data) or len(values) > MAX_REGION_COUNT or values[0] < 0:
        raise DatasetError(
            f"{path} is not an atlas of labels: it has {len(np.unique(volume.data))} values from "
            f"{volume.data.min():g} to {volume.data.max():g}. A label map holds 0 for no region and a "
            f"positive integer for each of at most {MAX_REGION_COUNT} regions."
        )
    labels = volume.with_data(np.searchsorted(values, data, side="right").astype(np.uint16))
    region_names = [names.get(int(value)) or f"region {int(value)}" for value in values]
    return RegionAtlas.from_labels(space, region_names, resample(labels, space.grid, nearest=True).data)


def _resample_weights(volume: Volume, grid: Grid, path: Path) -> tuple[np.ndarray, np.ndarray, float]:
    """Return a region's flat indices into ``grid``, their unscaled weights, and the volume's maximum."""
    empty = np.empty(0, np.intp), np.empty(0, np.float32), 0.0
    if (minimum := np.fmin.reduce(volume.data, axis=None)) < -INTEGER_TOLERANCE:
        raise DatasetError(f"{path} is not an atlas: it has negative values, down to {minimum:g}")
    support = volume.data > 0
    if not support.any():
        return empty
    volume = volume.crop(get_bounding_box(support, 1))
    volume = volume.with_data(np.nan_to_num(volume.data).clip(0))
    box = grid.get_enclosing_box(volume.grid.get_corners_mm(), volume.grid.spacing_mm.max())
    if min(grid.crop(box).shape) < 1:
        return empty
    weights = resample(volume, grid.crop(box)).data
    coordinates = np.nonzero(weights)
    indices = tuple(axis + side.start for axis, side in zip(coordinates, box, strict=True))
    return np.ravel_multi_index(indices, grid.shape), weights[coordinates], float(volume.data.max())


def _get_probability_scale(maximum: float, path: Path) -> float:
    for scale in PROBABILITY_SCALES:
        if maximum <= scale * (1 + INTEGER_TOLERANCE):
            return scale
    raise DatasetError(
        f"{path} is not an atlas: its values vary like probabilities, but reach {maximum:g}, over the "
        f"limit of {PROBABILITY_SCALES[-1]:g}. If they are labels, end the file's name with _dseg."
    )


def _get_volume_names(names: Mapping[int, str], volume_count: int, path: Path) -> list[str]:
    """Return one name for each volume. Tables count volumes from 0 or from 1, so only the order is used."""
    if not names:
        return (
            [get_file_label(path, "label")]
            if volume_count == 1
            else [f"region {n + 1}" for n in range(volume_count)]
        )
    indices = sorted(names)
    if indices == list(range(volume_count + 1)):
        # Index 0 is the background.
        del indices[0]
    if len(indices) != volume_count:
        raise DatasetError(
            f"{find_label_table(path)} has {len(indices)} names, but {path} has {volume_count} volumes"
        )
    return [names[index] for index in indices]
