"""Valid variants of an image file read identically, and invalid ones are refused with their cause."""

import errno
import gzip
import struct
from itertools import permutations, product

import nibabel as nb
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.eulerangles import euler2mat

import nsaad_bids
from nsaad_bids.demo.heads import generate_synthetic_head
from nsaad_bids.errors import ScanFailed, ScanRefused
from nsaad_bids.imaging import nifti
from nsaad_bids.imaging.itk import RAS_LPS, read_transform, write_transform
from nsaad_bids.imaging.laterality import MIRROR
from nsaad_bids.imaging.nifti import read_image, serialize_nifti, to_nifti
from nsaad_bids.imaging.transforms import Transform

RGB = np.dtype([(channel, "u1") for channel in "RGB"])


@pytest.fixture(scope="module")
def image():
    return to_nifti(generate_synthetic_head(0, spacing_mm=4.0)[0])


def test_all_48_voxel_orders_round_trip(image):
    clean = read_image(image).volume
    for order, flips in product(permutations(range(3)), product((1, -1), repeat=3)):
        saved = image.as_reoriented(np.column_stack([order, flips]))
        source = read_image(saved)
        assert np.array_equal(source.volume.data, clean.data) and source.volume.grid.matches(clean.grid)
        restored = source.to_source_grid(source.volume)
        assert np.array_equal(restored.dataobj, saved.dataobj) and np.allclose(restored.affine, saved.affine)


def serialize_voxels(image, data):
    return serialize_nifti(nb.Nifti1Image(data, image.affine))


def serialize_without_affine(image):
    unoriented = nb.Nifti1Image(image.dataobj, None)
    return gzip.compress(unoriented.to_bytes(), 1)


def serialize_oversized_header(image):
    header = image.header.copy()
    header.set_data_shape((1024, 1024, 513))
    return gzip.compress(header.binaryblock + bytes(1000))


def corrupt_compressed_stream(image):
    content = bytearray(serialize_nifti(image))
    content[len(content) // 2] ^= 0x10
    return content


def serialize_opposite_handedness(image):
    ambiguous = nb.Nifti1Image(image.dataobj, image.affine)
    ambiguous.set_qform(MIRROR @ image.affine, 1, update_affine=False)
    return serialize_nifti(ambiguous)


def serialize_with_extensions(image, extension_count, vox_offset=None):
    header = image.header.copy()
    header["vox_offset"] = 352 + 16 * extension_count if vox_offset is None else vox_offset
    extensions = struct.pack("<ii8x", 16, 0) * extension_count
    return gzip.compress(header.binaryblock + b"\1\0\0\0" + extensions + image.to_bytes()[352:], 1)


BAD_FILES = {
    "opposite handedness": serialize_opposite_handedness,
    "extension is .nii.gz, but the file is not compressed": lambda image: image.to_bytes(),
    "more than 1000 extensions": lambda image: serialize_with_extensions(image, 10**6),
    "extensions, which is the limit": lambda image: serialize_with_extensions(image, 10**6, vox_offset=0),
    "empty": lambda _: b"",
    "truncated": lambda image: serialize_nifti(image)[:20000],
    "damaged": corrupt_compressed_stream,
    "not a NIfTI": lambda _: b"<html>Please log in</html>",
    "git lfs pull": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "2D": lambda image: serialize_voxels(image, image.dataobj[:, :, 20:21]),
    "4D": lambda image: serialize_voxels(image, np.stack([image.dataobj] * 2, axis=-1)),
    "complex": lambda image: serialize_voxels(image, image.dataobj.astype(np.complex64)),
    "RGB": lambda image: serialize_voxels(image, np.zeros(image.shape, RGB)),
    "constant": lambda image: serialize_voxels(image, np.full(image.shape, 3, np.uint8)),
    "left and right are unknown": serialize_without_affine,
    "over the limit": serialize_oversized_header,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_invalid_file_is_refused_with_its_cause(image, cause, tmp_path):
    (tmp_path / "scan.nii.gz").write_bytes(BAD_FILES[cause](image))
    with pytest.raises(ScanRefused, match=cause):
        nsaad_bids.detect(tmp_path / "scan.nii.gz")


def test_dead_link_error_mentions_datalad(tmp_path):
    (tmp_path / "scan.nii.gz").symlink_to("gone")
    with pytest.raises(ScanRefused, match="datalad get"):
        read_image(tmp_path / "scan.nii.gz")


def test_crc_error_is_detected_in_image_opened_by_nibabel(image, tmp_path):
    content = bytearray(serialize_nifti(image))
    content[-8] ^= 1
    (tmp_path / "SCAN.NII.GZ").write_bytes(content)
    with pytest.raises(ScanRefused, match="damaged"):
        read_image(nb.load(tmp_path / "SCAN.NII.GZ"))


def test_compressed_file_named_nii_is_refused_with_its_extension(image, tmp_path):
    (tmp_path / "scan.nii").write_bytes(serialize_nifti(image))
    with pytest.raises(ScanRefused, match=r"rename it to \.nii\.gz"):
        read_image(tmp_path / "scan.nii")


def test_extensions_up_to_the_limit_are_accepted(image, tmp_path):
    (tmp_path / "scan.nii.gz").write_bytes(serialize_with_extensions(image, nifti.MAX_EXTENSIONS))
    np.testing.assert_array_equal(read_image(tmp_path / "scan.nii.gz").volume.data, image.dataobj)


def test_handedness_check_can_be_disabled(image, tmp_path):
    (tmp_path / "mask.nii.gz").write_bytes(serialize_opposite_handedness(image))
    volume = read_image(tmp_path / "mask.nii.gz", check_handedness=False).volume
    np.testing.assert_allclose(volume.affine, image.affine)


@pytest.mark.parametrize("as_path", [False, True])
def test_mgz_reads_like_nifti_and_gives_nifti_outputs(image, tmp_path, as_path):
    conformed = image.as_reoriented(np.array([[0, -1], [2, 1], [1, -1]]))
    path = tmp_path / "orig.mgz"
    nb.save(nb.MGHImage(conformed.get_fdata(dtype=np.float32), conformed.affine), path)
    source, expected = read_image(path if as_path else nb.load(path)), read_image(image).volume
    assert np.array_equal(source.volume.data, expected.data) and source.volume.grid.matches(expected.grid)
    output = nb.Nifti1Image.from_bytes(source.to_source_grid(source.volume).to_bytes())
    np.testing.assert_array_equal(output.dataobj, conformed.dataobj)
    np.testing.assert_allclose(output.affine, conformed.affine, atol=1e-3)


def test_formats_without_an_oriented_volume_are_refused(image, tmp_path):
    with pytest.raises(ScanRefused, match="left and right are unknown"):
        read_image(nb.AnalyzeImage(image.dataobj, image.affine))
    with pytest.raises(ScanRefused, match="GiftiImage, not a 3D volume"):
        read_image(nb.GiftiImage())
    (tmp_path / "orig.mgz").write_bytes(gzip.compress(b"text" * 100))
    with pytest.raises(ScanRefused, match="damaged"):
        read_image(tmp_path / "orig.mgz")


@pytest.mark.parametrize("function", ["_validate_extension_count", "_read_voxels"])
def test_io_error_is_a_failure_and_missing_file_a_refusal(image, tmp_path, monkeypatch, function):
    path = tmp_path / "scan.nii.gz"
    with pytest.raises(ScanRefused, match="No such file"):
        read_image(path)
    path.write_bytes(serialize_nifti(image))

    def raise_io_error(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(nifti, function, raise_io_error)
    with pytest.raises(ScanFailed, match="Stale file handle"):
        read_image(path)


@pytest.mark.parametrize("sform_code", [1, 2, 4])
@pytest.mark.parametrize(("qform_offset_mm", "shear"), [(0, 0), (31, 0), (31, 0.02)])
def test_transform_files_map_to_the_voxels_that_itk_reads(
    image, tmp_path, sform_code, qform_offset_mm, shear
):
    motion = nb.affines.from_matvec(euler2mat(qform_offset_mm / 100), (0, qform_offset_mm, 0))
    sform = image.affine + shear * np.eye(4, k=1)
    scan = nb.Nifti1Image(image.dataobj, None)
    scan.set_qform(motion @ image.affine, 1)
    scan.set_sform(sform, sform_code)
    scan.to_filename(tmp_path / "scan.nii")
    correction, itk_scan = (
        read_image(tmp_path / "scan.nii").itk_correction,
        sitk.ReadImage(tmp_path / "scan.nii"),
    )
    template_to_scan = Transform(nb.affines.from_matvec(euler2mat(0.1, 0.2), (3, 4, 5)))
    write_transform(template_to_scan, tmp_path / "forward.h5", output_correction=correction)
    write_transform(template_to_scan.inverse, tmp_path / "inverse.h5", input_correction=correction)

    voxel = (5, 30, 41)
    template_point = template_to_scan.inverse(nb.affines.apply_affine(sform, voxel)) * np.diag(RAS_LPS)[:3]
    itk_point = itk_scan.TransformIndexToPhysicalPoint(voxel)
    forward, inverse = (sitk.ReadTransform(tmp_path / name) for name in ("forward.h5", "inverse.h5"))
    np.testing.assert_allclose(forward.TransformPoint(template_point), itk_point, atol=0.01)
    np.testing.assert_allclose(inverse.TransformPoint(itk_point), template_point, atol=0.01)
    np.testing.assert_allclose(read_transform(tmp_path / "forward.h5").affine, template_to_scan.affine)
    np.testing.assert_allclose(
        read_transform(tmp_path / "inverse.h5").affine, template_to_scan.inverse.affine
    )
