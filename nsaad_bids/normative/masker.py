"""Conversion between volumes on the atlas grid and masked vectors of the brain voxels.

The brain is under a third of the grid, so voxel-wise statistics are computed on masked vectors.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from nsaad_bids.imaging.filters import apply_gaussian_filter, erode_mask
from nsaad_bids.imaging.laterality import flip_left_right, get_right_half_mask
from nsaad_bids.preprocessing.atlas import Atlas

# Fat, marrow and vessels adjacent to the brain affect voxels up to this depth.
SURFACE_DEPTH_MM = 6.0


@dataclass(frozen=True, eq=False)
class BrainMasker:
    """Operations on masked vectors, which have shape (..., voxel_count)."""

    atlas: Atlas

    @cached_property
    def flat_indices(self) -> np.ndarray:
        """The index of each brain voxel in the flattened grid."""
        return np.flatnonzero(self.atlas.brain)

    @cached_property
    def is_right(self) -> np.ndarray:
        """Whether each voxel is on or right of the midline."""
        return self.apply_mask(get_right_half_mask(self.atlas.grid))

    @cached_property
    def is_deep(self) -> np.ndarray:
        """Whether each voxel is more than `SURFACE_DEPTH_MM` below the brain surface."""
        radius_voxels = round(SURFACE_DEPTH_MM / self.atlas.grid.spacing_mm[0])
        return self.apply_mask(erode_mask(self.atlas.brain, radius_voxels))

    @cached_property
    def mirror_indices(self) -> np.ndarray:
        """The index of each voxel's contralateral voxel."""
        return self.apply_mask(flip_left_right(self.unmask(np.arange(len(self.flat_indices)))))

    def apply_mask(self, data: np.ndarray) -> np.ndarray:
        """Extract the brain voxels from an array of shape (..., x, y, z)."""
        return data.reshape(*data.shape[:-3], -1).take(self.flat_indices, axis=-1)

    def unmask(self, vector: np.ndarray) -> np.ndarray:
        """Return an array of shape (..., x, y, z) that is zero outside the brain."""
        data = np.zeros((*vector.shape[:-1], self.atlas.brain.size), vector.dtype)
        data[..., self.flat_indices] = vector
        return data.reshape(*vector.shape[:-1], *self.atlas.brain.shape)

    def flip_vector(self, vector: np.ndarray) -> np.ndarray:
        """Swap left and right."""
        return vector.take(self.mirror_indices, axis=-1)

    def expand_right_half(self, right_values: np.ndarray) -> np.ndarray:
        """Return the symmetric vector whose `is_right` voxels are `right_values`."""
        indices = np.cumsum(self.is_right) - 1
        return right_values.take(np.where(self.is_right, indices, self.flip_vector(indices)), axis=-1)

    def smooth_vector(self, vector: np.ndarray, sigma_mm: float) -> np.ndarray:
        """Apply a Gaussian filter that is normalized over the brain voxels."""
        return _smooth_and_mask(self, self.unmask(vector), sigma_mm) / _get_brain_fraction(self, sigma_mm)


def _smooth_and_mask(masker: BrainMasker, data: np.ndarray, sigma_mm: float) -> np.ndarray:
    return masker.apply_mask(apply_gaussian_filter(data, sigma_mm / masker.atlas.grid.spacing_mm))


@lru_cache(maxsize=16)
def _get_brain_fraction(masker: BrainMasker, sigma_mm: float) -> np.ndarray:
    return _smooth_and_mask(masker, masker.atlas.brain, sigma_mm)


@lru_cache(maxsize=2)
def get_brain_masker(atlas: Atlas) -> BrainMasker:
    """Return the masker of an atlas, cached so that its index arrays are computed once."""
    return BrainMasker(atlas)
