"""Measure B, the unit of the speed benchmark: the time that standard tools need for the paper's first steps.

These are N4, a median filter, and one affine and B-spline registration by elastix with the paper's
parameters, all in SimpleITK, on one whole head at 1 mm, with every core.
The paper runs four more registrations.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import SimpleITK as sitk
from nilearn.datasets import load_mni152_template

from benchmarks.datasets import get_image_path
from benchmarks.harness import TIMED_SUBJECT, build_parser, get_store
from nsaad_bids.imaging.itk import to_itk
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.registration.elastix_parameters import AFFINE, BSPLINE, COMMON_PARAMETERS

N4_SHRINK_FACTOR = 4
# Unlike the product, the paper's pipeline initializes elastix itself and writes the resampled image.
STANDALONE_PARAMETERS = {
    "AutomaticTransformInitialization": "true",
    "Interpolator": "BSplineInterpolator",
    "BSplineInterpolationOrder": 1,
    "ResampleInterpolator": "FinalBSplineInterpolator",
    "WriteResultImage": "true",
}


def measure_baseline(scan_path: Path) -> float:
    """Return B in seconds."""
    template = to_itk(read_image(load_mni152_template(resolution=1)).volume)
    start = time.perf_counter()
    scan = sitk.ReadImage(scan_path, sitk.sitkFloat32)
    shrunk = sitk.Shrink(scan, [N4_SHRINK_FACTOR] * 3)
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.Execute(shrunk, sitk.OtsuThreshold(shrunk, 0, 1))
    corrected = sitk.Divide(scan, sitk.Exp(n4.GetLogBiasFieldAsImage(scan)))
    parameter_maps = [
        {
            key: str(value).split()
            for key, value in (COMMON_PARAMETERS | stage | STANDALONE_PARAMETERS).items()
        }
        for stage in (AFFINE, BSPLINE)
    ]
    with TemporaryDirectory() as output_directory:
        elastix = sitk.ElastixImageFilter()
        elastix.SetFixedImage(template)
        elastix.SetMovingImage(sitk.Median(corrected))
        elastix.SetParameterMap(parameter_maps[0])
        elastix.AddParameterMap(parameter_maps[1])
        elastix.SetOutputDirectory(output_directory)
        elastix.LogToConsoleOff()
        elastix.Execute()
    return time.perf_counter() - start


def main() -> None:
    store = get_store(build_parser(__doc__).parse_args())
    print(f"\n{measure_baseline(get_image_path(store.get_dataset('stroke'), TIMED_SUBJECT)):.1f}")


if __name__ == "__main__":
    main()
