"""Native-space volumes of a scan's compartments, for use as covariates."""

from functools import cache

import numpy as np
lazy from scipy import ndimage

from nsaad_bids.imaging.metrics import compute_volume_ml
from nsaad_bids.imaging.transforms import Transform, sample_volume
from nsaad_bids.imaging.volume import Volume, get_bounding_box
from nsaad_bids.networks.encoding import Label
from nsaad_bids.preprocessing.atlas import BRAIN_STRUCTURES
from nsaad_bids.preprocessing.spaces import load_corrected_atlas

VOLUME_DESCRIPTIONS = {
    "intracranial_ml": "The intracranial volume, including lesion cavities",
    "left_cerebrum_ml": "The grey and white matter of the left cerebral hemisphere outside the final mask",
    "right_cerebrum_ml": "The grey and white matter of the right cerebral hemisphere outside the final mask",
    "left_lateral_ventricle_ml": "The left lateral ventricle and its temporal horn, outside the final mask",
    "right_lateral_ventricle_ml": "The right lateral ventricle and its temporal horn, outside the final mask",
}


def compute_volumes(
    *,
    tissues: Volume,
    structures: Volume,
    intracranial_mask: Volume,
    lesion_mask: Volume,
    scan_to_template: Transform,
) -> dict[str, float]:
    """Return the volumes of ``VOLUME_DESCRIPTIONS`` in ml.

    Parameters
    ----------
    tissues, structures, intracranial_mask : Volume
        The scan's tissue labels, ``BRAIN_STRUCTURES`` labels and two masks, all on one grid.
    lesion_mask : Volume
        The final mask, on the same grid. Voxels labelled as lesion but outside it count as tissue.
    scan_to_template : Transform
        It separates the lateral ventricles from each other, and from the third and fourth.
    """
    voxel_ml, intact = tissues.grid.voxel_ml, lesion_mask.data == 0
    is_tissue = (tissues.data >= Label.GM) & (tissues.data <= Label.LESION) & intact
    tissue_counts = np.bincount(
        structures.data[is_tissue].astype(np.intp), minlength=len(BRAIN_STRUCTURES) + 1
    )
    ventricle_voxels = np.argwhere((tissues.data == Label.VENTRICLE) & intact)
    points_mm = scan_to_template(tissues.grid.to_world(ventricle_voxels))
    lateral_x_mm = points_mm[~sample_volume(_get_midline_ventricle_zone(), points_mm, nearest=True), 0]
    counts = {
        "left_cerebrum_ml": tissue_counts[BRAIN_STRUCTURES.index("left cerebrum") + 1],
        "right_cerebrum_ml": tissue_counts[BRAIN_STRUCTURES.index("right cerebrum") + 1],
        "left_lateral_ventricle_ml": np.count_nonzero(lateral_x_mm < 0),
        "right_lateral_ventricle_ml": np.count_nonzero(lateral_x_mm >= 0),
    }
    volumes_ml = {name: round(float(count * voxel_ml), 3) for name, count in counts.items()}
    return {"intracranial_ml": round(compute_volume_ml(intracranial_mask), 3)} | volumes_ml


@cache
def _get_midline_ventricle_zone() -> Volume:
    """Return the template voxels that are nearer to the third or fourth ventricle than to a lateral one."""
    atlas = load_corrected_atlas()
    labels = {
        label: name for label, name in enumerate(atlas.region_names, start=1) if name.endswith("ventricle")
    }
    regions = atlas.to_volume(atlas.regions).crop(get_bounding_box(np.isin(atlas.regions, list(labels)), 4))
    _, nearest = ndimage.distance_transform_edt(~np.isin(regions.data, list(labels)), return_indices=True)
    midline_labels = [label for label, name in labels.items() if "lateral" not in name]
    return regions.with_data(np.isin(regions.data[tuple(nearest)], midline_labels))
