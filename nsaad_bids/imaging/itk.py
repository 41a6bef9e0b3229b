"""Conversion to and from ITK, which uses LPS+ millimeters and arrays indexed (z, y, x)."""

from pathlib import Path
from threading import Lock

import numpy as np
import SimpleITK as sitk

from nsaad_bids.imaging.transforms import Transform, transform_vectors
from nsaad_bids.imaging.volume import Volume

RAS_LPS = np.diag([-1.0, -1, 1, 1])
"""Its own inverse."""
# ITK's HDF5 library is not thread-safe.
_HDF5_LOCK = Lock()


def to_itk(volume: Volume) -> sitk.Image:
    affine = RAS_LPS @ volume.affine
    spacing = volume.grid.spacing_mm
    image = sitk.GetImageFromArray(volume.data.T, isVector=volume.data.ndim == 4)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


def from_itk(image: sitk.Image) -> Volume:
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return Volume(np.array(sitk.GetArrayViewFromImage(image).T, order="C"), RAS_LPS @ affine)


def _to_itk_affine(affine: np.ndarray) -> sitk.AffineTransform:
    lps = RAS_LPS @ affine @ RAS_LPS
    return sitk.AffineTransform(lps[:3, :3].ravel().tolist(), lps[:3, 3].tolist())


def _to_itk_header_correction(matrix: np.ndarray) -> list[sitk.Transform]:
    """Encode a correction as a translation after a linear step, by which `read_transform` recognizes it."""
    lps = RAS_LPS @ matrix @ RAS_LPS
    linear = sitk.AffineTransform(lps[:3, :3].ravel().tolist(), (0, 0, 0))
    return [sitk.TranslationTransform(3, lps[:3, 3].tolist()), linear]


def write_transform(
    transform: Transform,
    path: Path,
    *,
    input_correction: np.ndarray | None = None,
    output_correction: np.ndarray | None = None,
) -> None:
    """Write an ITK composite .h5 file.

    ANTs names a file by the direction in which it resamples images, so ``from-T1w_to-<template>`` holds
    ``template_to_scan``.

    Parameters
    ----------
    transform : Transform
    path : Path
    input_correction, output_correction : ndarray, shape (4, 4), optional
        The `SourceImage.itk_correction` of the image in whose space the transform's input or output
        points are. The file is then valid for that image as ITK and ANTs read it.
    """
    # ITK applies the last step first.
    steps: list[sitk.Transform] = (
        [] if np.array_equal(transform.after, np.eye(4)) else [_to_itk_affine(transform.after)]
    )
    if transform.displacement is not None:
        field = transform_vectors(RAS_LPS, transform.displacement.data).astype(float)
        steps.append(sitk.DisplacementFieldTransform(to_itk(transform.displacement.with_data(field))))
    if not steps or not np.array_equal(transform.before, np.eye(4)):
        steps.append(_to_itk_affine(transform.before))
    if output_correction is not None:
        steps = _to_itk_header_correction(output_correction) + steps
    if input_correction is not None:
        steps += _to_itk_header_correction(np.linalg.inv(input_correction))
    try:
        with _HDF5_LOCK:
            sitk.WriteTransform(sitk.CompositeTransform(steps), str(path))
    except RuntimeError as error:
        raise OSError(f"cannot write {path.name}") from error


def read_transform(path: Path) -> Transform:
    """Read the transform that was passed to `write_transform`, without its header corrections."""
    with _HDF5_LOCK:
        composite = sitk.CompositeTransform(sitk.ReadTransform(str(path)))
    after, displacement, before = np.eye(4), None, np.eye(4)
    steps = (
        composite.GetNthTransform(index).Downcast() for index in range(composite.GetNumberOfTransforms())
    )
    for step in steps:
        if isinstance(step, sitk.TranslationTransform):
            next(steps)  # The linear step of the same header correction.
            continue
        if isinstance(step, sitk.DisplacementFieldTransform):
            field = from_itk(step.GetDisplacementField())
            displacement = field.with_data(transform_vectors(RAS_LPS, field.data))
            continue
        lps = np.eye(4)
        lps[:3, :3] = np.reshape(step.GetMatrix(), (3, 3))
        lps[:3, 3] = step.TransformPoint((0, 0, 0))
        if displacement is None:
            after = after @ RAS_LPS @ lps @ RAS_LPS
        else:
            before = before @ RAS_LPS @ lps @ RAS_LPS
    return Transform(after, displacement, before)
