"""Compute the built-in atlas from whole-head controls and their DLMUSE labels.

usage: python scripts/build_atlas.py IXI_TRAIN

The controls are registered to the symmetric ICBM 2009a template and averaged with their mirror images.
A second round registers to that mean, which has their own contrast, and gives the atlas.
"""

import csv
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from nilearn.datasets import load_mni152_template
from scipy import ndimage
from threadpoolctl import threadpool_limits

from nsaad_bids import data as package_data
from nsaad_bids.imaging.filters import apply_gaussian_filter, smooth_to_resolution
from nsaad_bids.imaging.laterality import flip_left_right, get_right_half_mask
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Grid, Volume, build_translation
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.pipeline import preprocess_scan
from nsaad_bids.registration.engines import DeformableConfig

SPACE = "MNI152NLin2009aSym"
# The brain with the scalp above and beside it. It ends before the nose and the mouth.
GRID = Grid((89, 107, 89), build_translation((-88, -124, -80)) @ np.diag([2.0, 2, 2, 1]))
FIRST_ROUND_CONTROLS = 30
# Closes sulci and fissures, so that a structure includes its sulcal CSF.
CLOSING_VOXELS = 2
SPELLINGS = {"WM": "white matter", "DC": "diencephalon", "3rd": "third", "4th": "fourth"}


def format_region_name(name: str) -> str:
    """``Frontal_WM_R`` becomes ``right frontal white matter``."""
    side = {"_R": "right ", "_L": "left "}.get(name[-2:], "")
    words = re.findall(r"WM|DC|\d+(?:rd|th|to\d+)|[A-Z][a-z]+", name)
    text = " ".join(SPELLINGS.get(word, word.lower()) for word in words)
    text = re.sub(r"(\d)to(\d)", r"\1 to \2", text).replace("brain stem", "brainstem")
    return side + text.replace("inf lat ", "inferior lateral ")


def get_contralateral_name(name: str) -> str:
    return re.sub("^(left|right)", lambda side: "left" if side[0] == "right" else "right", name)


def symmetrize(data: np.ndarray) -> np.ndarray:
    return (data + flip_left_right(data)) / 2


def read_labels(scan: Path) -> Volume:
    subject = scan.parts[-3]
    return read_image(scan.parents[2] / f"derivatives/labels/{subject}/anat/{subject}_dseg.nii.gz").volume


def fill_brain_mask(labels: np.ndarray) -> np.ndarray:
    return ndimage.binary_fill_holes(ndimage.binary_closing(labels > 0, iterations=CLOSING_VOXELS))


def build_initial_atlas(template: Volume, region_names: tuple[str, ...]) -> Atlas:
    """Derive an atlas from the template alone: a brain mask, with its deep and dark voxels as ventricles."""
    head = resample(smooth_to_resolution(template, 2.0), GRID).data
    brain = resample(template, GRID).data > 0
    deep = ndimage.distance_transform_edt(brain) > 10
    return Atlas(
        space=SPACE,
        output_grid=template.grid,
        affine=GRID.affine,
        head=head / np.percentile(head[brain], 85),
        structures=100 * brain[None].astype(np.uint8),
        regions=brain.astype(np.uint8),
        ventricles=100 * (deep & (head < np.percentile(head[deep], 2))).astype(np.uint8),
        region_names=region_names,
    )


def average_controls(atlas: Atlas, scans: list[Path], names: dict[int, str]) -> Atlas:
    """Register every control to `atlas`, and return the atlas of their mean."""
    region_lookup = np.zeros(max(names) + 1, np.uint8)
    region_lookup[list(names)] = np.arange(1, len(names) + 1)
    region_counts = np.zeros((len(names) + 1, *GRID.shape), np.float32)
    total, valid_count, enclosed = np.zeros((3, *GRID.shape), np.float32)
    for path in scans:
        scan = read_image(path).volume
        preprocessed = preprocess_scan(scan, atlas, "fast", DeformableConfig())
        whole_head = resample(scan, GRID, preprocessed.template_to_scan, fill=np.nan).data
        cropped_head = resample(preprocessed.native, GRID, preprocessed.template_to_scan, fill=np.nan).data
        head = np.where(
            np.isnan(cropped_head), whole_head / np.nanpercentile(whole_head[atlas.brain], 85), cropped_head
        )
        total += np.nan_to_num(head)
        valid_count += np.isfinite(head)
        labels = read_labels(path)
        regions = region_lookup[
            resample(labels, GRID, preprocessed.template_to_scan, nearest=True).data.astype(int)
        ]
        region_counts[(regions, *np.indices(GRID.shape))] += 1
        enclosed += fill_brain_mask(regions)
    head = symmetrize(total) / np.maximum(symmetrize(valid_count), 1)
    return add_anatomy(replace(atlas, head=head), region_counts[1:] / len(scans), enclosed / len(scans))


def add_anatomy(atlas: Atlas, fractions: np.ndarray, enclosed: np.ndarray) -> Atlas:
    """Add the anatomical maps, from the fraction of controls that have each region at each voxel."""
    names = atlas.region_names
    fractions = (
        fractions + flip_left_right(fractions)[[names.index(get_contralateral_name(name)) for name in names]]
    ) / 2

    def sum_fractions(pattern: str) -> np.ndarray:
        return fractions[[bool(re.search(pattern, name)) for name in names]].sum(axis=0)

    cerebellum, brainstem = sum_fractions("cerebell|fourth"), sum_fractions("brainstem")
    structure_maps = np.stack([fractions.sum(axis=0) - cerebellum - brainstem, cerebellum, brainstem]).clip(0)
    structure_maps += 1e-3 * apply_gaussian_filter(structure_maps, 2.0)
    structure_maps *= symmetrize(enclosed) / np.maximum(structure_maps.sum(axis=0), 1e-9)
    right_weight = get_right_half_mask(GRID) / (
        1 + (get_right_half_mask(GRID) & flip_left_right(get_right_half_mask(GRID)))
    )
    structures = [
        structure_map * side
        for structure_map in structure_maps[:2]
        for side in (right_weight, 1 - right_weight)
    ] + [structure_maps[2]]
    nearest = ndimage.distance_transform_edt(fractions.sum(axis=0) < 0.25, return_indices=True)
    regions = (fractions.argmax(axis=0) + 1)[tuple(nearest[1])] * (nearest[0] <= 4)
    return replace(
        atlas,
        structures=np.rint(100 * np.stack(structures)).astype(np.uint8),
        regions=regions.astype(np.uint8),
        ventricles=np.rint(100 * sum_fractions("ventricle")).astype(np.uint8),
    )


@threadpool_limits.wrap(1, "blas")
def build_atlas(scans: list[Path]) -> Atlas:
    with (scans[0].parents[2] / "derivatives/labels/dseg.tsv").open() as table:
        names = {
            int(row["index"]): format_region_name(row["name"])
            for row in csv.DictReader(table, delimiter="\t")
        }
    template = read_image(load_mni152_template(resolution=1)).volume
    atlas = build_initial_atlas(template, tuple(names.values()))
    atlas = replace(atlas, head=average_controls(atlas, scans[:FIRST_ROUND_CONTROLS], names).head)
    return average_controls(atlas, scans, names)


def main(dataset: Path) -> None:
    metadata, arrays = build_atlas(sorted(dataset.glob("sub-*/anat/*_T1w.nii.gz"))).to_arrays()
    directory = Path(package_data.__file__).parent
    (directory / "atlas.json").write_text(json.dumps(metadata, indent=1) + "\n")
    np.savez_compressed(directory / "atlas.npz", allow_pickle=False, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
