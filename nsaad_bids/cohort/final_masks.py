"""One scan's mask after its review, in each space. Each form is computed on first use."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nsaad_bids.derivatives.derived_masks import (
    FINAL_MASK_ENDING,
    is_derived_mask_current,
    write_derived_mask,
)
from nsaad_bids.derivatives.digest import decode_mask
from nsaad_bids.derivatives.manual_masks import compute_voxel_checksum, measure_edit
from nsaad_bids.derivatives.paths import MASK_ENDING
from nsaad_bids.derivatives.serializers import ICBM_2009_URL, TEMPLATE_RESOLUTION
from nsaad_bids.derivatives.superseded import apply_amendments
from nsaad_bids.errors import DatasetError, ScanFailed, ScanRefused
from nsaad_bids.files import hash_json
from nsaad_bids.imaging.metrics import compute_volume_ml
from nsaad_bids.imaging.nifti import MNI152, SourceImage, read_image, serialize_nifti, to_nifti
from nsaad_bids.imaging.transforms import Transform
from nsaad_bids.imaging.volume import Grid, Volume
lazy from nsaad_bids.derivatives.edits import read_stored_transform
lazy from nsaad_bids.derivatives.volumes import measure_stored_volumes
lazy from nsaad_bids.preprocessing.spaces import warp_mask_to_template

if TYPE_CHECKING:
    from nsaad_bids.cohort.entries import CohortEntry


def read_named_image(path: Path, *, check_handedness: bool = True) -> SourceImage:
    """Read an image that the run cannot continue without, or raise `DatasetError` with its path."""
    try:
        return read_image(path, check_handedness=check_handedness)
    except (ScanRefused, ScanFailed) as error:
        raise DatasetError(f"{path}: {error}") from error


@dataclass(frozen=True, eq=False)
class FinalMask:
    """The mask of an entry whose status is ok, without its dropped findings and with its added candidates."""

    entry: CohortEntry

    @property
    def source_hash(self) -> str:
        """Changes whenever the final mask or the scan's transform does."""
        return hash_json([self.entry.record.checksum, self.entry.rating.amendments])

    @cached_property
    def image(self) -> SourceImage:
        """The stored mask file, whose `to_source_grid` gives images on the input's exact grid."""
        return read_named_image(self.entry.paths.mask, check_handedness=False)

    @cached_property
    def native(self) -> Volume:
        """Boolean, on the whole input grid, in RAS order."""
        mask = self.image.volume.with_data(self.image.volume.data > 0)
        try:
            return apply_amendments(mask, self.entry.paths, self.entry.rating.amendments)
        except ScanRefused as error:
            raise DatasetError(f"a label image of {self.entry.name} cannot be read: {error}") from error

    @cached_property
    def automatic(self) -> Volume | None:
        """The detected mask. None if the detection refused the scan, or release 0.1 did not keep it."""
        if self.entry.record.automatic_volume_ml is None:
            return None
        volume = read_named_image(self.entry.paths.automatic_mask, check_handedness=False).volume
        return volume.with_data(volume.data > 0)

    @cached_property
    def template_to_scan(self) -> Transform:
        try:
            return read_stored_transform(self.entry.paths, self.entry.record)
        except ScanRefused as error:
            raise DatasetError(f"{error}.") from error

    @property
    def volume_ml(self) -> float:
        if self.entry.rating.is_amended:
            return round(compute_volume_ml(self.native), 3)
        return self.entry.record.volume_ml or 0.0

    @property
    def added_ml(self) -> float | None:
        """The volume that lies outside the automatic mask."""
        if self.entry.rating.is_amended:
            return measure_edit(self.native, self.automatic)[1]
        return self.entry.record.added_ml

    @property
    def volumes_ml(self) -> dict[str, float] | None:
        """The columns of summary_volumes.tsv. None for results without tissue labels."""
        if not self.entry.rating.is_amended:
            return self.entry.record.volumes_ml
        try:
            return measure_stored_volumes(self.entry.paths, self.native, self.template_to_scan)
        except ScanRefused as error:
            raise DatasetError(f"a label image of {self.entry.name} cannot be read: {error}") from error

    @cached_property
    def template_voxels(self) -> tuple[Grid, np.ndarray]:
        """The grid of the model's template, and the C-order flat indices of the mask on it."""
        grid, indices = decode_mask(self.entry.digest.template_mask)
        if self.entry.rating.is_amended:
            indices = self.warp_to_grid(grid)
        return grid, indices

    def warp_to_grid(self, grid: Grid) -> np.ndarray:
        """Return the flat indices of the mask on a grid in template space."""
        return np.flatnonzero(warp_mask_to_template(self.native, grid, self.template_to_scan).data)

    @cached_property
    def uncovered_voxels(self) -> np.ndarray:
        """The flat indices, on the template's grid, of the brain voxels neither examined nor drawn."""
        uncovered_mask = self.entry.digest.uncovered_mask
        if not uncovered_mask:
            return np.empty(0, np.intp)
        indices = decode_mask(uncovered_mask)[1]
        if self.entry.record.edited:
            return np.setdiff1d(indices, self.template_voxels[1], assume_unique=True)
        return indices

    def write_final_masks(self) -> tuple[Path, Path]:
        """Write desc-final_mask in native and in template space, unless it is current. Return the paths."""
        paths, record, is_amended = self.entry.paths, self.entry.record, self.entry.rating.is_amended
        native_path = paths.get_native_path(FINAL_MASK_ENDING)
        if not is_derived_mask_current(native_path, self.source_hash, paths.scan.uri):
            if is_amended:
                content = serialize_nifti(self.image.to_source_grid(self.native))
            else:
                content = paths.mask.read_bytes()
            checksum = compute_voxel_checksum(self.native) if is_amended else record.mask_voxel_checksum
            fields = {"SpatialReference": paths.scan.uri, "MaskVoxelChecksum": checksum}
            self.write_mask(native_path, content, self.source_hash, fields)
        template_path = paths.get_template_path(record.template, FINAL_MASK_ENDING)
        if not is_derived_mask_current(template_path, self.source_hash, ICBM_2009_URL):
            if is_amended:
                grid, indices = self.template_voxels
                data = np.zeros(grid.shape, bool)
                data.flat[indices] = True
                content = serialize_nifti(to_nifti(Volume(data, grid.affine), MNI152))
            else:
                content = paths.get_template_path(record.template, MASK_ENDING).read_bytes()
            fields = {"SpatialReference": ICBM_2009_URL, "Resolution": TEMPLATE_RESOLUTION}
            self.write_mask(template_path, content, self.source_hash, fields)
        return native_path, template_path

    def write_mask(
        self, path: Path, content: bytes, source_hash: str, fields: Mapping[str, str | None]
    ) -> None:
        write_derived_mask(
            self.entry.paths, path, content, source_hash, {"Origin": self.entry.origin, **fields}
        )
