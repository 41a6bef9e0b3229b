"""Read the masks that users draw, and distinguish them from the ones that a run may replace."""

from pathlib import Path

from isal import isal_zlib
lazy import nibabel as nb
lazy import numpy as np

from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.derivatives.schema import EDITED_IN_PLACE, ScanRecord
from nsaad_bids.errors import ScanRefused
from nsaad_bids.files import compute_file_sha256, hash_json
lazy from nsaad_bids.imaging.metrics import compute_volume_ml
lazy from nsaad_bids.imaging.nifti import MNI152, ImageSource, SourceImage, read_image, serialize_nifti
lazy from nsaad_bids.imaging.transforms import resample_mask
lazy from nsaad_bids.imaging.volume import Grid, Volume
lazy from nsaad_bids.methods.detection import MAX_MASK_LABELS

AUTOMATIC_ORIGIN = "detected"
# A mask that lies less than this much inside the scan's field of view is in another world space.
MIN_FRACTION_INSIDE_SCAN = 0.9


def read_stored_image(source: ImageSource) -> SourceImage:
    """Release 0.1 accepted a qform and an sform of opposite handedness, and copied both to its outputs."""
    return read_image(source, check_handedness=False)


def read_mask(source: ImageSource) -> Volume:
    volume = read_stored_image(source).volume
    return volume.with_data(volume.data > 0)


def read_manual_mask(source: ImageSource, scan: SourceImage, template_grid: Grid | None = None) -> Volume:
    """Return a user's mask as a boolean volume on the scan's grid. Raises `ScanRefused` if it is no mask.

    A mask on another grid is resampled through the world coordinates, provided that `template_grid` is
    given and that the mask is not in a template's space.
    """
    try:
        image = read_image(source, check_handedness=template_grid is not None)
    except ScanRefused as error:
        raise ScanRefused(f"the edited mask cannot be used: {error}") from error
    mask, grid = image.volume.with_data(image.volume.data > 0), scan.volume.grid
    if (value_count := len(np.unique(image.volume.data[mask.data]))) > MAX_MASK_LABELS:
        raise ScanRefused(
            f"the edited mask holds grey levels, not labels: it has {value_count} positive values, over the "
            f"limit of {MAX_MASK_LABELS}. Save it as zeros and ones"
        )
    if mask.grid.matches(grid):
        return Volume(mask.data, grid.affine)
    if template_grid is None:
        raise ScanRefused(
            f"the edited mask is not on the scan's grid: its shape is {mask.grid.shape} and the scan's "
            f"{grid.shape}, or their affines differ. Pass a mask on another grid with --edited"
        )
    is_scan_in_template = scan.header["sform_code"] == MNI152 or grid.matches(template_grid)
    if (image.header["sform_code"] == MNI152 or mask.grid.matches(template_grid)) and not is_scan_in_template:
        raise ScanRefused("the edited mask is not on the scan's grid but in template space")
    indices = grid.to_voxels(mask.grid.to_world(np.argwhere(mask.data)))
    is_inside = ((indices >= -0.5) & (indices <= np.array(grid.shape) - 0.5)).all(axis=1)
    if len(indices) and is_inside.mean() < MIN_FRACTION_INSIDE_SCAN:
        raise ScanRefused(
            f"the edited mask is not in the scan's world space: {is_inside.mean():.0%} of it lies inside "
            f"the scan, under the limit of {MIN_FRACTION_INSIDE_SCAN:.0%}"
        )
    return resample_mask(mask, grid)


def compute_voxel_checksum(mask: Volume) -> str:
    """Hash a boolean volume in RAS order, so that compression, data type and voxel order do not matter."""
    return hash_json([mask.grid.shape, isal_zlib.crc32(np.packbits(mask.data).data), int(mask.data.sum())])


def measure_edit(mask: Volume, automatic_mask: Volume | None) -> tuple[float | None, float | None]:
    """Return the volume of the automatic mask, and the volume that `mask` adds to it, in ml."""
    if automatic_mask is None:
        return None, None
    added = mask.with_data(mask.data & ~automatic_mask.data)
    return round(compute_volume_ml(automatic_mask), 3), round(compute_volume_ml(added), 3)


def is_mask_unchanged(paths: DerivativePaths, record: ScanRecord) -> bool:
    """Whether the mask file has the voxels that the record describes."""
    if compute_file_sha256(paths.mask) == record.mask_checksum:
        return True
    try:
        return compute_voxel_checksum(read_mask(paths.mask)) == record.mask_voxel_checksum
    except ScanRefused:
        return False


def get_manual_origin(paths: DerivativePaths, record: ScanRecord | None) -> str | None:
    """Return how the stored mask was edited, or None if it is automatic or absent."""
    if not paths.mask.exists():
        return None
    if record and record.ok:
        return record.edited if is_mask_unchanged(paths, record) else EDITED_IN_PLACE
    if record and record.edited == EDITED_IN_PLACE:
        return EDITED_IN_PLACE
    # The record was deleted, or a run was killed before it described the mask.
    origin = _read_signed_origin(paths.mask) or EDITED_IN_PLACE
    return None if origin == AUTOMATIC_ORIGIN else origin


def serialize_signed_mask(mask: nb.Nifti1Image, origin: str) -> bytes:
    """Serialize a mask with a header signature that is valid only until a voxel changes."""
    mask.header["descrip"] = _compute_signature(np.asanyarray(mask.dataobj), origin)
    return serialize_nifti(mask)


def _read_signed_origin(path: Path) -> str | None:
    try:
        image = read_stored_image(path)
    except ScanRefused:
        return None
    signature = image.header["descrip"].item().decode("latin-1")
    origin = signature.rpartition(" ")[2]
    voxels = np.asanyarray(image.to_source_grid(image.volume.with_data(image.volume.data > 0)).dataobj)
    return origin if signature == _compute_signature(voxels, origin) else None


def _compute_signature(voxels: np.ndarray, origin: str) -> str:
    return f"nsaad-bids {isal_zlib.crc32(voxels.ravel(order='F').data):08x} {origin}"
