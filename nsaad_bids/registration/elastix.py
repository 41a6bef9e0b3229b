"""The paper's engine: elastix, with the settings of its par0000 parameter files.

Coordinates stay RAS: ITK assumes LPS only when it reads or writes a file.
"""

from tempfile import TemporaryDirectory
from typing import Any

import itk
import numpy as np

from nsaad_bids.errors import ScanFailed
from nsaad_bids.imaging.threads import get_thread_count
from nsaad_bids.imaging.transforms import Transform
from nsaad_bids.imaging.volume import Volume, build_translation
from nsaad_bids.registration.elastix_parameters import AFFINE, BSPLINE, COMMON_PARAMETERS
from nsaad_bids.registration.engines import DeformableConfig
from nsaad_bids.registration.resampled_pair import ResampledPair, resample_pair

# The paper's voxel size. The pyramids smooth by voxels, so larger voxels would oversmooth.
SPACING_MM = 1.0


def register_affine(fixed: Volume, moving: Volume, mask: Volume, initial: Transform) -> Transform:
    pair = resample_pair(fixed, moving, mask, initial, SPACING_MM)
    result = _run_elastix(pair, AFFINE).GetParameterMap(0)
    parameters, center = (
        np.array(result[key], float) for key in ("TransformParameters", "CenterOfRotationPoint")
    )
    centered_affine = build_translation(parameters[9:])
    centered_affine[:3, :3] = parameters[:9].reshape(3, 3)
    return pair.compose_affine(build_translation(center) @ centered_affine @ build_translation(-center))


def register_deformable(
    fixed: Volume, moving: Volume, mask: Volume, initial: Transform, config: DeformableConfig
) -> Transform:
    pair = resample_pair(fixed, moving, mask, initial, SPACING_MM)
    result = _run_elastix(pair, BSPLINE)
    # transformix always writes the field to a file as well.
    with TemporaryDirectory() as directory:
        field = itk.transformix_deformation_field(
            _to_itk_image(pair.moving), result, output_directory=directory
        )
    return pair.compose_displacement(itk.array_from_image(field).T, config.spacings_mm[-1])


def _to_itk_image(volume: Volume) -> Any:
    image = itk.image_from_array(np.ascontiguousarray(volume.data.T))
    image.SetSpacing(volume.grid.spacing_mm.tolist())
    image.SetOrigin(volume.affine[:3, 3].tolist())
    return image


def _run_elastix(pair: ResampledPair, stage: dict[str, Any]) -> Any:
    itk.MultiThreaderBase.SetGlobalDefaultNumberOfThreads(get_thread_count())
    settings = itk.ParameterObject.New()
    settings.AddParameterMap({key: str(value).split() for key, value in (COMMON_PARAMETERS | stage).items()})
    try:
        _, result = itk.elastix_registration_method(
            _to_itk_image(pair.fixed),
            _to_itk_image(pair.moving),
            fixed_mask=_to_itk_image(pair.mask),
            parameter_object=settings,
            log_to_console=False,
        )
    except RuntimeError as error:
        raise ScanFailed("the registration failed: elastix stopped with an error") from error
    return result
