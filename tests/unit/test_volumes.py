import numpy as np
import pytest

from nsaad_bids.analysis.volumes import VOLUME_DESCRIPTIONS, compute_volumes
from nsaad_bids.imaging.transforms import Transform
from nsaad_bids.imaging.volume import Volume, build_translation
from nsaad_bids.preprocessing.spaces import load_corrected_atlas


def test_volumes_separate_sides_and_follow_final_mask():
    atlas = load_corrected_atlas()
    points_mm, scan_to_template = atlas.grid.get_points_mm(), build_translation((-200, 0, 0))

    def select_regions(*names):
        return np.isin(atlas.regions, [atlas.region_names.index(name) + 1 for name in names])

    left, right = (
        select_regions(f"{side} lateral ventricle", f"{side} inferior lateral ventricle")
        for side in ("left", "right")
    )
    left &= points_mm[..., 0] < 0
    right &= (points_mm[..., 0] > 0) & (points_mm[..., 1] > -20)
    ventricles = left | right | select_regions("third ventricle", "fourth ventricle")
    lesion, dropped = (
        np.linalg.norm(points_mm - centre_mm, axis=-1) < 7 for centre_mm in ((-40, 0, 30), (40, 0, 30))
    )
    arrays = {
        "tissues": np.select([lesion | dropped, ventricles, atlas.brain], [5, 2, 4]),
        "structures": atlas.structure_labels,
        "intracranial_mask": atlas.brain,
        "lesion_mask": lesion,
    }
    affine = np.linalg.inv(scan_to_template) @ atlas.affine
    actual = compute_volumes(
        **{name: Volume(data, affine) for name, data in arrays.items()},
        scan_to_template=Transform(scan_to_template),
    )
    left_tissue, right_tissue = (
        (atlas.structure_labels == label) & ~ventricles & ~lesion for label in (2, 1)
    )
    expected = [atlas.brain, left_tissue, right_tissue, left, right]
    assert actual == pytest.approx(
        {name: mask.sum() * 0.008 for name, mask in zip(VOLUME_DESCRIPTIONS, expected, strict=True)}
    )
