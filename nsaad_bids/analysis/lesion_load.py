"""Regional lesion loads. Regions may overlap and have weights. Masks are flat indices into their grid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from nsaad_bids.analysis.output_spaces import OutputSpace
from nsaad_bids.imaging.transforms import IDENTITY, resample
from nsaad_bids.imaging.volume import Grid, get_bounding_box
from nsaad_bids.preprocessing.spaces import load_corrected_atlas

# A region with more of its tissue outside the coverage mask has no load: that part would count as healthy.
MAX_UNEXAMINED_FRACTION = 0.2
# A tract tapers to a few voxels at its ends, which any lesion would cover. Cross-sections smaller than this
# fraction of the region's median are ignored.
MIN_SECTION_FRACTION = 0.25


@dataclass(frozen=True)
class Loads:
    """Each array has one value for each region, and NaN where the region is empty or was not examined."""

    fraction: np.ndarray
    """The weighted fraction of the region that the mask covers."""
    volume_ml: np.ndarray
    """The weighted volume of the overlap, in the atlas's space."""
    max_section_fraction: np.ndarray
    """The largest fraction that the mask covers of any cross-section of the region."""


@dataclass(frozen=True, eq=False)
class RegionAtlas:
    """Named regions on the grid of ``space``, as three parallel arrays with one entry for each membership."""

    space: OutputSpace
    names: Sequence[str]
    voxels: np.ndarray
    """Flat indices into ``space.grid``."""
    region_indices: np.ndarray
    weights: np.ndarray
    """float32, from 0 to 1."""
    has_sections: bool = True
    """False for the built-in regions, which are not tracts. Their cross-sectional overlap is NaN."""
    _coverage_matrices: dict[bytes, tuple[sparse.csr_array, np.ndarray]] = field(default_factory=dict)

    @classmethod
    def from_labels(cls, space: OutputSpace, names: Sequence[str], labels: np.ndarray) -> RegionAtlas:
        """Build an atlas from a label image on ``space.grid``, in which label n is ``names[n - 1]``."""
        voxels = np.flatnonzero(labels != 0)
        return cls(
            space,
            names,
            voxels,
            labels.ravel()[voxels].astype(np.int32) - 1,
            np.ones(len(voxels), np.float32),
        )

    @classmethod
    def from_weights(
        cls, space: OutputSpace, names: Sequence[str], regions: Iterable[tuple[np.ndarray, np.ndarray]]
    ) -> RegionAtlas:
        """Build an atlas from each region's flat indices and weights."""
        voxels, weights = zip(*regions, strict=True)
        region_indices = np.repeat(np.arange(len(voxels), dtype=np.int32), list(map(len, voxels)))
        return cls(space, names, np.concatenate(voxels), region_indices, np.concatenate(weights))

    @cached_property
    def volumes_ml(self) -> np.ndarray:
        return self._sum_by_region(self.weights) * self.space.grid.voxel_ml

    @cached_property
    def section_axes(self) -> np.ndarray:
        """For each region, the grid axis along which it has the largest weighted variance."""
        total = np.maximum(self._sum_by_region(self.weights), np.finfo(float).tiny)
        variances = [
            self._sum_by_region(self.weights * position_mm**2) / total
            - (self._sum_by_region(self.weights * position_mm) / total) ** 2
            for position_mm in self._coordinates * self.space.grid.spacing_mm[:, None]
        ]
        return np.argmax(variances, axis=0)

    def compute_loads(self, voxels: np.ndarray, template_grid: Grid, unexamined_voxels: np.ndarray) -> Loads:
        """Measure the overlap of a mask with every region.

        The cross-sectional overlap is taken in the slices perpendicular to ``section_axes``: axial slices
        for the corticospinal tract.

        Parameters
        ----------
        voxels : ndarray
            The mask, as flat indices into ``space.grid``.
        template_grid : Grid
            The grid of the scan's template-space outputs.
        unexamined_voxels : ndarray
            The brain voxels outside the scan's coverage mask, as flat indices into ``template_grid``.
        """
        matrix, areas = self._sections
        overlaps = _sum_rows(matrix, voxels).reshape(areas.shape)
        valid = (self.volumes_ml > 0) & self._is_examined(template_grid, unexamined_voxels)
        volume_ml = np.where(valid, overlaps.sum(axis=1), np.nan) * self.space.grid.voxel_ml
        return Loads(
            fraction=np.minimum(volume_ml / self.volumes_ml, 1),
            volume_ml=volume_ml,
            max_section_fraction=np.where(
                valid & self.has_sections, (overlaps / areas).max(axis=1).clip(max=1), np.nan
            ),
        )

    @cached_property
    def _coordinates(self) -> np.ndarray:
        return np.array(np.unravel_index(self.voxels, self.space.grid.shape), np.int32)

    @cached_property
    def _sections(self) -> tuple[sparse.csr_array, np.ndarray]:
        """The weights by voxel and (region, slice), and each section's area, infinite where it is ignored."""
        shape, columns = (len(self.names), 1), self.region_indices
        if self.has_sections:
            shape = (len(self.names), max(self.space.grid.shape))
            slices = self._coordinates[self.section_axes[self.region_indices], np.arange(len(self.voxels))]
            columns = self.region_indices * shape[1] + slices
        areas = np.bincount(columns, self.weights, shape[0] * shape[1]).reshape(shape)
        median_areas = np.ma.median(np.ma.masked_equal(areas, 0), axis=1).filled(np.inf)
        areas[areas < MIN_SECTION_FRACTION * median_areas[:, None]] = np.inf
        return _build_matrix(self.weights, self.voxels, columns, self.space.grid, areas.size), areas

    def _is_examined(self, template_grid: Grid, unexamined_voxels: np.ndarray) -> np.ndarray | bool:
        if not len(unexamined_voxels):
            return True
        key = np.append(template_grid.affine, template_grid.shape).tobytes()
        if key not in self._coverage_matrices:
            is_same_grid = self.space.to_template is IDENTITY and self.space.grid.matches(template_grid)
            rows = self.voxels if is_same_grid else self.space.map_to_template(template_grid)[self.voxels]
            brain = _resample_brain_labels(load_corrected_atlas().brain, template_grid)
            self._coverage_matrices[key] = (
                _build_matrix(self.weights, rows, self.region_indices, template_grid, len(self.names)),
                self._sum_by_region(self.weights * brain.ravel()[rows]),
            )
        matrix, brain_weights = self._coverage_matrices[key]
        return _sum_rows(matrix, unexamined_voxels) <= MAX_UNEXAMINED_FRACTION * brain_weights

    def _sum_by_region(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.region_indices, values, len(self.names))


def load_builtin_regions(space: OutputSpace) -> RegionAtlas:
    """Return the regions of the built-in atlas on a grid in template space."""
    atlas = load_corrected_atlas()
    labels = _resample_brain_labels(atlas.regions, space.grid)
    return replace(RegionAtlas.from_labels(space, atlas.region_names, labels), has_sections=False)


def _resample_brain_labels(labels: np.ndarray, grid: Grid) -> np.ndarray:
    """Resample labels from the corrected atlas's grid. Only the brain's bounding box is visited."""
    atlas = load_corrected_atlas()
    volume = atlas.to_volume(labels * atlas.brain).crop(get_bounding_box(atlas.brain, 1))
    box, resampled = grid.get_enclosing_box(volume.grid.get_corners_mm()), np.zeros(grid.shape, labels.dtype)
    resampled[box] = resample(volume, grid.crop(box), nearest=True).data
    return resampled


def _build_matrix(
    weights: np.ndarray, rows: np.ndarray, columns: np.ndarray, grid: Grid, column_count: int
) -> sparse.csr_array:
    indices = (rows.astype(np.int32), columns.astype(np.int32))
    return sparse.csr_array((weights, indices), shape=(np.prod(grid.shape), column_count))


def _sum_rows(matrix: sparse.csr_array, rows: np.ndarray) -> np.ndarray:
    # With any other index or value type, SciPy would convert the whole matrix on each call.
    selector = (np.ones(len(rows), np.float32), rows.astype(np.int32), np.array([0, len(rows)], np.int32))
    return (sparse.csr_array(selector, shape=(1, matrix.shape[0])) @ matrix).toarray()[0].astype(float)
