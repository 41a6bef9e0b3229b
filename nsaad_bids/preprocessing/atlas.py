"""The atlas: the registration target and its anatomical maps, in the symmetric template's space."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import numpy as np
lazy from nilearn.datasets import load_mni152_template

from nsaad_bids.imaging.filters import smooth_to_resolution
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Grid, Volume
lazy from nsaad_bids.imaging.nifti import read_image

BRAIN_STRUCTURES = ("right cerebrum", "left cerebrum", "right cerebellum", "left cerebellum", "brainstem")
"""Label n of a structure label image is ``BRAIN_STRUCTURES[n - 1]``."""


@dataclass(frozen=True, eq=False)
class Atlas:
    """Every array is on `grid`, which is in RAS order and centered on the midline."""

    space: str
    """The template's BIDS name, which names the output space."""
    output_grid: Grid
    """The template's own 1 mm grid."""
    affine: np.ndarray
    head: np.ndarray
    """The registration target: a whole head, with a WM intensity near 1."""
    structures: np.ndarray
    """Shape (5, x, y, z): each structure's probability in percent, including the CSF that it encloses."""
    regions: np.ndarray
    """Label n is ``region_names[n - 1]``. Every brain voxel has one."""
    ventricles: np.ndarray
    """The probability of ventricle, in percent."""
    region_names: tuple[str, ...]

    @property
    def grid(self) -> Grid:
        return Grid(self.head.shape, self.affine)

    def to_volume(self, data: np.ndarray) -> Volume:
        return Volume(data, self.affine)

    @cached_property
    def brain(self) -> np.ndarray:
        return self.structures.sum(axis=0) >= 50

    @cached_property
    def structure_labels(self) -> np.ndarray:
        return np.where(self.brain, self.structures.argmax(axis=0) + 1, 0).astype(np.uint8)

    def with_template(self, template: Volume, space: str) -> Atlas:
        """Return this atlas with a release of the symmetric ICBM 2009 template as the target's brain."""
        brain = resample(smooth_to_resolution(template, self.grid.spacing_mm[0]), self.grid).data
        brain = (brain + flip_left_right(brain)) / 2
        brain *= np.percentile(self.head[self.brain], 90) / np.percentile(brain[self.brain], 90)
        head = np.where(self.brain, brain, self.head)
        return replace(self, space=space, output_grid=template.grid, head=head)

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the JSON-compatible metadata and the arrays, under their stored names."""
        metadata = {
            "space": self.space,
            "output_shape": list(self.output_grid.shape),
            "output_affine": self.output_grid.affine.tolist(),
            "affine": self.affine.tolist(),
            "region_names": list(self.region_names),
        }
        arrays = {
            "head": self.head.astype(np.float16),
            "parts": self.structures,
            "regions": self.regions,
            "ventricles": self.ventricles,
        }
        return metadata, arrays

    @staticmethod
    def from_arrays(metadata: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Atlas:
        return Atlas(
            space=metadata["space"],
            output_grid=Grid(tuple(metadata["output_shape"]), np.array(metadata["output_affine"])),
            affine=np.array(metadata["affine"]),
            head=np.array(arrays["head"], np.float32),
            structures=np.array(arrays["parts"]),
            regions=np.array(arrays["regions"]),
            ventricles=np.array(arrays["ventricles"]),
            region_names=tuple(metadata["region_names"]),
        )


@cache
def load_builtin_atlas() -> Atlas:
    directory = files("nsaad_bids.data")
    with (directory / "atlas.npz").open("rb") as arrays:
        return Atlas.from_arrays(json.loads((directory / "atlas.json").read_bytes()), np.load(arrays))


def load_template_atlas() -> Atlas:
    """Return the built-in atlas with nilearn's symmetric ICBM 2009a template as the target's brain."""
    atlas = load_builtin_atlas()
    return atlas.with_template(read_image(load_mni152_template(resolution=1)).volume, atlas.space)
