"""The grids on which masks and atlases meet, each with its transform to template space."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from threading import Lock

import nibabel as nb
import numpy as np
from isal import igzip

from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.errors import OptionError
from nsaad_bids.imaging.nifti import MNI152, SourceImage, read_image, to_nifti
from nsaad_bids.imaging.transforms import IDENTITY, Transform
from nsaad_bids.imaging.volume import Grid, Volume, apply_affine
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.preprocessing.spaces import load_standard_grid, load_warp

# The spacing of a scan's own displacement field, so composition loses no detail.
COMPOSED_SPACING_MM = 3.0
TEMPLATEFLOW_URL = "https://github.com/templateflow"
# Keeps several threads from each registering the same template.
_TRANSFORM_LOCK = Lock()


@dataclass(frozen=True, eq=False)
class OutputSpace:
    """A named template and its voxel grid."""

    name: str
    """The BIDS ``space-`` label."""
    grid: Grid
    """In RAS order. Masks in this space are flat C-order indices into it."""
    uri: str = ""
    """The ``SpatialReference`` of images in this space."""
    load_transform: Callable[[], Transform] = field(default=lambda: IDENTITY)
    """Returns ``to_template``. It is called on first use, since it may run a registration."""
    reference: SourceImage | None = None
    """The image whose header and voxel order the outputs take, if they differ from ``grid``."""

    @property
    def to_template(self) -> Transform:
        with _TRANSFORM_LOCK:
            return self._transform

    @cached_property
    def _transform(self) -> Transform:
        return self.load_transform()

    def compose_with(self, template_to_scan: Transform) -> Transform:
        """Return the single transform from this space to the scan."""
        if self.to_template is IDENTITY:
            return template_to_scan
        # Only the head needs a displacement, and a smaller field makes a smaller file.
        head_mm = apply_affine(
            np.linalg.inv(self.to_template.affine), load_builtin_atlas().grid.get_corners_mm()
        )
        grid = self.grid.crop(self.grid.get_enclosing_box(head_mm)).with_spacing(COMPOSED_SPACING_MM)
        return self.to_template.compose(template_to_scan, grid)

    def to_image(self, volume: Volume) -> nb.Nifti1Image:
        return to_nifti(volume, MNI152) if self.reference is None else self.reference.to_source_grid(volume)

    def read_voxels(self, path: Path) -> np.ndarray:
        """Return the flat indices of a mask file from `to_image`, without reorienting the whole image."""
        assert self.reference is not None
        image_class = nb.Nifti2Image if isinstance(self.reference.header, nb.Nifti2Header) else nb.Nifti1Image
        data = np.asarray(image_class.from_bytes(igzip.decompress(path.read_bytes())).dataobj)
        file_indices = np.unravel_index(np.flatnonzero(data.ravel("F") != 0), data.shape[:3], order="F")
        indices = list(file_indices)
        for file_axis, (axis, direction) in enumerate(self.reference.orientation.astype(int)):
            is_flipped = direction < 0
            indices[axis] = (
                data.shape[file_axis] - 1 - file_indices[file_axis] if is_flipped else file_indices[file_axis]
            )
        return np.ravel_multi_index(indices, self.grid.shape)

    def map_to_template(self, template_grid: Grid) -> np.ndarray:
        """Return the flat index of the nearest voxel of ``template_grid``, for each voxel of ``grid``."""
        voxels = self.to_template.map_grid(self.grid, template_grid).reshape(3, -1)
        return np.ravel_multi_index(tuple(np.rint(voxels).astype(np.int32)), template_grid.shape, mode="clip")


@cache
def load_standard_space(name: str) -> OutputSpace:
    """Return one of ``STANDARD_SPACES``, or raise OptionError."""
    if name not in STANDARD_SPACES:
        raise OptionError(f"the space must be one of {', '.join(STANDARD_SPACES)}, not {name!r}")
    grid = load_standard_grid(name)
    reference = read_image(to_nifti(Volume(np.zeros(grid.shape, np.uint8), grid.affine), MNI152))
    return OutputSpace(
        name, reference.volume.grid, f"{TEMPLATEFLOW_URL}/tpl-{name}", partial(load_warp, name), reference
    )
