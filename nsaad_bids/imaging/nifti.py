"""Read and validate images, and write results on an input's exact grid as NIfTI."""

import errno
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nb
import numpy as np
from isal import igzip, isal_zlib
from nibabel import orientations
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import FileBasedImage, ImageFileError
from nibabel.freesurfer.mghformat import MGHError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError, SpatialImage

from nsaad_bids.errors import ScanFailed, ScanRefused
from nsaad_bids.imaging.volume import Volume

# 2 GiB as float32.
MAX_VOXELS = 2**29
# Real headers have a few extensions. nibabel parses them all when it opens a file.
MAX_EXTENSIONS = 1000
MM_PER_UNIT = {1: 1000.0, 3: 0.001}
"""By NIfTI unit code: meters and microns. Any other code is read as millimeters."""
SCANNER, ALIGNED, MNI152 = 1, 2, 4
"""NIfTI's qform and sform codes."""
GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)
# ITK's limit on the deviation of an sform's direction matrix from orthonormality.
ITK_SHEAR_TOLERANCE = 1e-4
GZIP_MAGIC = b"\x1f\x8b"
PERMANENT_ERRNOS = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EINVAL)
DECODING_ERRORS: tuple[Any, ...] = (
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    OverflowError,
    struct.error,
    zlib.error,
    isal_zlib.error,
    ImageFileError,
    HeaderDataError,
    MGHError,
)

ImageSource = str | Path | SpatialImage


@dataclass(frozen=True, eq=False)
class SourceImage:
    """An input image, reoriented to the voxel order closest to RAS, with the means to invert that."""

    volume: Volume
    header: nb.Nifti1Header
    orientation: np.ndarray
    """The nibabel orientation array from the file's voxel order to `volume`'s."""

    def to_source_grid(self, volume: Volume) -> nb.Nifti1Image:
        """Return an image with the input's shape, voxel order, sform and qform.

        `volume` is on the grid of `self.volume` or on a box of it. Voxels outside that box are zero.
        """
        dtype = np.uint8 if volume.data.dtype == bool else volume.data.dtype
        shape = self.header.get_data_shape()
        data = np.zeros(shape[:3], dtype, order="F")
        corner = np.rint(self.volume.grid.to_voxels(volume.affine[:3, 3])).astype(int)
        box = tuple(map(slice, corner, corner + volume.grid.shape, strict=True))
        orientations.apply_orientation(data, self.orientation)[box] = volume.data
        # A new header, because the input's text fields and extensions may identify the patient.
        header = type(self.header)()
        header.set_data_shape(shape)
        header.set_data_dtype(dtype)
        for name in GEOMETRY_FIELDS:
            header[name] = self.header[name]
        image_class = nb.Nifti2Image if isinstance(header, nb.Nifti2Header) else nb.Nifti1Image
        return image_class(data.reshape(shape, order="F"), header.get_best_affine(), header)

    @property
    def itk_correction(self) -> np.ndarray | None:
        """The 4 x 4 matrix from `volume`'s world coordinates to ITK's for this file, or None if they agree.

        If both are set, nibabel uses the sform. ITK, and therefore ANTs, uses it only if its code is
        `SCANNER` and it has no shear, and otherwise uses the qform.
        """
        if not (self.header["qform_code"] and self.header["sform_code"]):
            return None
        to_mm = _get_unit_scaling(self.header)
        qform, sform = to_mm @ self.header.get_qform(), to_mm @ self.header.get_sform()
        direction = sform[:3, :3] / nb.affines.voxel_sizes(sform)
        is_orthonormal = np.allclose(direction @ direction.T, np.eye(3), rtol=0, atol=ITK_SHEAR_TOLERANCE)
        if (self.header["sform_code"] == SCANNER and is_orthonormal) or np.allclose(qform, sform, atol=1e-3):
            return None
        return qform @ np.linalg.inv(sform)


def read_image(source: ImageSource, *, check_handedness: bool = True) -> SourceImage:
    """Read a 3D scan, mask or template as float32, in RAS+ millimeters.

    Parameters
    ----------
    source : str, Path or nibabel image
        NIfTI-1, NIfTI-2, or another format of nibabel that defines left and right, such as MGZ.
    check_handedness : bool
        Refuse a qform and an sform of opposite handedness. If False, the sform is used.

    Raises
    ------
    ScanRefused
        If the content is unusable. The message names the cause.
    ScanFailed
        If the operating system reports a read error, which may be transient.
    """
    image = _convert_to_nifti(source if isinstance(source, FileBasedImage) else _open_image(Path(source)))
    _validate_header(image)
    if check_handedness:
        _validate_handedness(image.header)
    affine = _get_unit_scaling(image.header) @ image.affine
    orientation = orientations.io_orientation(affine)
    with _translate_read_errors("the file is truncated or damaged: its voxels cannot be read"):
        voxels = _read_voxels(image).reshape(image.shape[:3], order="A")
    data = np.array(orientations.apply_orientation(voxels, orientation), np.float32, order="C")
    affine = affine @ orientations.inv_ornt_aff(orientation, voxels.shape)
    return SourceImage(Volume(data, affine), image.header, orientation)


def read_voxel_count(path: Path) -> int:
    """Return the number of voxels according to the header, or 0 if the header is unusable."""
    try:
        image = _convert_to_nifti(_open_image(path))
        _validate_header(image)
    except ScanRefused, ScanFailed:
        return 0
    return math.prod(image.shape)


@contextmanager
def _translate_read_errors(damage_message: str) -> Iterator[None]:
    try:
        yield
    except DECODING_ERRORS as error:
        raise ScanRefused(damage_message) from error
    except OSError as error:
        # gzip and nibabel report damaged content as an OSError without an errno.
        if error.errno is None:
            raise ScanRefused(damage_message) from error
        error_class = ScanRefused if error.errno in PERMANENT_ERRNOS else ScanFailed
        raise error_class(f"the file cannot be read: {error.strerror}") from error


def _read_voxels(image: nb.Nifti1Image) -> np.ndarray:
    proxy = image.dataobj
    if not (type(proxy) is ArrayProxy and str(proxy.file_like).lower().endswith(".gz")):
        return np.asanyarray(proxy)
    with igzip.open(proxy.file_like) as file:
        layout = (proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter)
        voxels = np.asanyarray(ArrayProxy(file, layout, mmap=False))
        # gzip verifies its CRC at the end of the stream, which nibabel does not reach.
        file.read(1)
    return voxels


def _open_image(path: Path) -> FileBasedImage:
    if path.is_symlink() and not path.exists():
        raise ScanRefused("the file is a dead link; in a DataLad dataset, fetch it with `datalad get`")
    with _translate_read_errors("the file is not a NIfTI image, or its header is truncated or damaged"):
        with path.open("rb") as file:
            _validate_signature(file.read(64), path.suffix.lower())
        _validate_extension_count(path)
        return nb.load(path)


def _get_header_layout(prefix: bytes) -> tuple[type[nb.Nifti1Header], str] | None:
    """Return the header class and the byte order that a file's first four bytes declare, if it is NIfTI."""
    for header_class in (nb.Nifti1Header, nb.Nifti2Header):
        for byte_order in "<>":
            if prefix[:4] == struct.pack(f"{byte_order}i", header_class.sizeof_hdr):
                return header_class, byte_order
    return None


def _validate_signature(prefix: bytes, suffix: str) -> None:
    if not prefix:
        raise ScanRefused("the file is empty")
    if prefix.startswith(b"version https://git-lfs"):
        raise ScanRefused("the file is a Git LFS pointer; fetch the image with `git lfs pull`")
    if prefix.startswith(b"/annex/objects/"):
        raise ScanRefused("the file is a git-annex pointer; fetch the image with `datalad get`")
    if suffix == ".gz" and _get_header_layout(prefix):
        raise ScanRefused("the extension is .nii.gz, but the file is not compressed; rename it to .nii")
    if suffix == ".nii" and prefix.startswith(GZIP_MAGIC):
        raise ScanRefused("the extension is .nii, but the file is compressed; rename it to .nii.gz")


def _validate_extension_count(path: Path) -> None:
    with ImageOpener(str(path)) as file:
        if (layout := _get_header_layout(prefix := file.read(4))) is None:
            return
        header_class, byte_order = layout
        header = header_class(prefix + file.read(header_class.sizeof_hdr - 4), byte_order, check=False)
        if file.read(4)[:1] in (b"", b"\0"):
            return
        for _ in range(MAX_EXTENSIONS + 1):
            # An extension is at least 16 bytes, and starts with its size.
            if 0 <= header["vox_offset"] - file.tell() < 16 or len(size_field := file.read(4)) < 4:
                return
            file.seek(file.tell() + max(struct.unpack(f"{byte_order}i", size_field)[0], 8) - 4)
    raise ScanRefused(f"the header has more than {MAX_EXTENSIONS} extensions, which is the limit")


def _convert_to_nifti(image: FileBasedImage) -> nb.Nifti1Image:
    if isinstance(image, nb.Nifti1Pair):
        return image  # type: ignore[return-value]
    if not isinstance(image, SpatialImage):
        raise ScanRefused(f"the image is a {type(image).__name__}, not a 3D volume")
    if isinstance(image, nb.AnalyzeImage) or image.affine is None:
        raise ScanRefused(f"a {type(image).__name__} stores no orientation, so left and right are unknown")
    with _translate_read_errors(f"the {type(image).__name__} cannot be converted to NIfTI"):
        return nb.Nifti1Image(image.dataobj, image.affine, dtype=image.get_data_dtype())


def _validate_header(image: nb.Nifti1Image) -> None:
    """Run every check that needs no voxel data."""
    shape = tuple(map(int, image.shape))
    shape_text = " x ".join(map(str, shape))
    if math.prod(shape) > MAX_VOXELS:
        raise ScanRefused(f"the header claims {shape_text} voxels, over the limit of 2^29")
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise ScanRefused(f"the image is 2D ({shape_text}), not a 3D volume")
    if any(size != 1 for size in shape[3:]):
        raise ScanRefused(f"the image is a 4D series ({shape_text}), not one 3D volume")
    if image.get_data_dtype().kind not in "iuf":
        voxel_type = "complex" if image.get_data_dtype().kind == "c" else "RGB"
        raise ScanRefused(f"the voxels are {voxel_type} values, not real scalars")
    if image.affine is None or not (image.header["qform_code"] or image.header["sform_code"]):
        raise ScanRefused("the header has neither a qform nor an sform, so left and right are unknown")
    if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine[:3, :3]) < 3:
        voxel_sizes = ", ".join(f"{size:g}" for size in nb.affines.voxel_sizes(image.affine))
        raise ScanRefused(f"the NIfTI affine is singular or not finite: voxel sizes are ({voxel_sizes})")


def _validate_handedness(header: nb.Nifti1Header) -> None:
    if not (header["qform_code"] and header["sform_code"]):
        return
    with _translate_read_errors("the header's qform is not a valid rotation"):
        qform, sform = header.get_qform(), header.get_sform()
    if np.linalg.det(qform) * np.linalg.det(sform) < 0:
        qform_codes, sform_codes = ("".join(nb.aff2axcodes(affine)) for affine in (qform, sform))
        raise ScanRefused(
            f"the qform ({qform_codes}) and the sform ({sform_codes}) have opposite handedness, so left and "
            "right are ambiguous; copy the correct one over the other"
        )


def _get_unit_scaling(header: nb.Nifti1Header) -> np.ndarray:
    scale = MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    return np.diag([scale, scale, scale, 1])


def to_nifti(volume: Volume, space_code: int = ALIGNED) -> nb.Nifti1Image:
    """Return a NIfTI-1 image with the volume's affine as its qform and sform. Booleans become uint8."""
    data = volume.data.view(np.uint8) if volume.data.dtype == bool else volume.data
    image = nb.Nifti1Image(data, volume.affine)
    image.set_sform(volume.affine, space_code)
    image.set_qform(volume.affine, space_code)
    image.header.set_xyzt_units("mm")
    return image


def serialize_nifti(image: nb.Nifti1Image) -> bytes:
    """Return the bytes of a .nii.gz file, which depend on the image only."""
    return igzip.compress(image.to_bytes(), compresslevel=1, mtime=0)
