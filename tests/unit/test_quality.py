import numpy as np
import pytest

from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.preprocessing import quality
from nsaad_bids.preprocessing.intensity import sanitize_intensities

T1W_INTENSITIES = (0.25, 0.68, 1.0)


@pytest.mark.parametrize(
    ("validate", "arguments", "message"),
    [
        (quality.validate_brain_volume, (120,), "120 ml, under 300 ml"),
        (quality.validate_orientation, (0.93,), "orientation.* 0.93, over 0.5"),
        (quality.validate_localization, (np.eye(4), 9.5), "residual is 9.5 mm, over 8 mm"),
        (quality.validate_localization, (np.diag([2, 1, 1, 1]), 1), "1.00 to 2.00, outside 0.75 to 1.7"),
        (quality.validate_localization, (np.diag([-1, 1, 1, 1]), 1), "-1.00 to 1.00"),
        (quality.validate_predicted_contrast, (0.8,), "not T1-weighted.* 0.80, over 0.7"),
        (
            quality.validate_tissue_contrast,
            ((0.9, 0.95, 1),),
            "CSF is darker than white matter by 10%, under 20%",
        ),
        (
            quality.validate_tissue_contrast,
            ((0.2, 1.2, 1),),
            "gray matter is darker than white matter by -20%",
        ),
        (quality.validate_tissue_contrast, ((np.nan, 0.7, 1),), "not T1-weighted"),
        (quality.validate_coverage, (0.5,), "coverage.* 50%, under 70%"),
        (quality.evaluate_quality, (0.2, T1W_INTENSITIES, 1, False), "match is 0.20, under"),
    ],
)
def test_refusal_names_the_check_its_value_and_its_limit(validate, arguments, message):
    with pytest.raises(ScanRefused, match=message):
        validate(*arguments)


def test_each_metric_beyond_its_warning_limit_gets_one_warning():
    assert quality.evaluate_quality(0.8, T1W_INTENSITIES, 1, False).warnings == ()
    warnings = quality.evaluate_quality(quality.MIN_NCC, (0.7, 0.9, 1), 0.9, False).warnings
    assert len(warnings) == 3
    for warning, word in zip(warnings, ("match", "contrast", "left out"), strict=True):
        assert word in warning


def test_int16_overflow_is_refused_but_the_full_signed_range_is_not():
    ramp = np.broadcast_to(np.linspace(0, 50_000, 40), (40, 40, 40))
    affine = np.diag([4.0, 4, 4, 1])
    with pytest.raises(ScanRefused, match="overflowed int16"):
        sanitize_intensities(Volume(ramp.astype(np.uint16).view(np.int16).astype(np.float32), affine))
    assert sanitize_intensities(Volume((1.3 * ramp - 32_768).astype(np.float32), affine)).data.max() < 1.1
