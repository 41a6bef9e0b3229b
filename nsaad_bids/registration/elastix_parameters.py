"""The paper's elastix parameters (par0000), importable without the `elastix` extra."""

COMMON_PARAMETERS = {
    "Registration": "MultiResolutionRegistration",
    "Metric": "AdvancedMattesMutualInformation",
    "NumberOfHistogramBins": 32,
    "ImageSampler": "RandomCoordinate",
    "NumberOfSpatialSamples": 2000,
    "NewSamplesEveryIteration": "true",
    # A sampling region at the mask's edge may hold too few voxels. Then another is drawn.
    "MaximumNumberOfSamplingAttempts": 10,
    "FixedImagePyramid": "FixedSmoothingImagePyramid",
    "MovingImagePyramid": "MovingSmoothingImagePyramid",
    "Interpolator": "LinearInterpolator",
    "Resampler": "DefaultResampler",
    "ResampleInterpolator": "FinalLinearInterpolator",
    "WriteResultImage": "false",
}
AFFINE = {
    "Transform": "AffineTransform",
    "NumberOfResolutions": 4,
    "Optimizer": "AdaptiveStochasticGradientDescent",
    "MaximumNumberOfIterations": 500,
    "AutomaticScalesEstimation": "true",
}
BSPLINE = {
    "Transform": "BSplineTransform",
    "FinalGridSpacingInPhysicalUnits": 5,
    "NumberOfResolutions": 5,
    "Optimizer": "StandardGradientDescent",
    "MaximumNumberOfIterations": 2000,
    "SP_a": 10000,
    "SP_A": 100,
    "SP_alpha": 0.6,
    "UseRandomSampleRegion": "true",
    "SampleRegionSize": "50 50 50",
}
