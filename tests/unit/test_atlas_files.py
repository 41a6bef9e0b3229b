from pathlib import Path

import nibabel as nb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nsaad_bids.analysis.atlas_files import read_atlas, select_atlas_space
from nsaad_bids.analysis.lesion_load import RegionAtlas
from nsaad_bids.analysis.output_spaces import OutputSpace
from nsaad_bids.analysis.region_names import read_region_names
from nsaad_bids.errors import DatasetError, OptionError
from nsaad_bids.imaging.volume import Grid, build_translation

GRID = Grid((40, 44, 48), build_translation((-20, -22, -10)))
SPACE = OutputSpace("MNI152NLin2009aSym", GRID)
X, Y, Z = np.moveaxis(GRID.get_points_mm(), -1, 0)
RADIUS_MM = np.sqrt(X**2 + Y**2 + (Z - 14) ** 2)
NO_VOXELS = np.empty(0, int)


def save_atlas(path, data, affine=GRID.affine):
    nb.Nifti1Image(data, affine).to_filename(path)
    return path


def compute_loads(atlas, mask, unexamined=None):
    unexamined_voxels = NO_VOXELS if unexamined is None else np.flatnonzero(unexamined)
    return atlas.compute_loads(np.flatnonzero(mask), GRID, unexamined_voxels)


@given(st.integers(0, 10**6))
def test_loads_match_dense_computation(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random((3, *GRID.shape), np.float32) * (rng.random((3, *GRID.shape)) < 0.02)
    mask = rng.uniform(0, 30) > RADIUS_MM
    regions = [(np.flatnonzero(region), region[region > 0]) for region in weights]
    loads = compute_loads(RegionAtlas.from_weights(SPACE, "abc", regions), mask)
    expected = weights[:, mask].sum(axis=1)
    assert loads.volume_ml == pytest.approx(expected / 1000, rel=1e-4)
    assert loads.fraction == pytest.approx(expected / weights.sum(axis=(1, 2, 3)), rel=1e-4)


def test_cropped_coarse_flipped_label_map_keeps_sides(tmp_path):
    labels = np.zeros((10, 6, 6), np.int16)
    labels[:5], labels[5:] = 300, 7
    affine = build_translation((8.5, -4.5, 0.5)) @ np.diag([-2.0, 2, 2, 1])
    (tmp_path / "halves.txt").write_text("7 Left\n300 Right\n")
    atlas = read_atlas(save_atlas(tmp_path / "halves.nii.gz", labels, affine), SPACE)
    loads = compute_loads(atlas, X < -5)
    assert atlas.names == ["Left", "Right"]
    assert atlas.volumes_ml == pytest.approx([1.44, 1.44])
    assert loads.fraction == pytest.approx([0.5, 0]) and loads.volume_ml == pytest.approx([0.72, 0])


@pytest.mark.parametrize(("first_index", "extension"), [(0, ".nii.gz"), (1, ".nii")])
def test_stack_gives_overlapping_tracts_and_cross_sections(tmp_path, first_index, extension):
    vertical = (np.abs(X + 5) <= 2) & (np.abs(Y) <= 2) & (Z >= 0) & (Z < 30)
    vertical |= (X == -5) & (Y == 0) & (Z == 30)
    horizontal = (np.abs(X + 5) <= 2) & (np.abs(Y) <= 15) & (np.abs(Z - 10) <= 2)
    stack = np.stack([vertical, horizontal, X > 99], axis=-1).astype(np.int32)
    flip = build_translation((GRID.shape[0] - 1, 0, 0)) @ np.diag([-1.0, 1, 1, 1])
    (tmp_path / "tracts.txt").write_text(
        "".join(f"{first_index + n}\t{name}\n" for n, name in enumerate("VHE"))
    )
    atlas = read_atlas(save_atlas(tmp_path / f"tracts{extension}", stack[::-1], GRID.affine @ flip), SPACE)
    assert atlas.names == ["V", "H", "E"] and atlas.section_axes[:2].tolist() == [2, 1]
    loads = compute_loads(atlas, (Z == 10) & (X <= -5) | (Z == 30))
    assert loads.fraction == pytest.approx([16 / 751, 3 / 25, np.nan], nan_ok=True)
    assert loads.max_section_fraction == pytest.approx([3 / 5, 3 / 25, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("name", "scale", "level_count"),
    [("map", 1, 1000), ("map", 100, 100), ("map", 255, 255), ("map", 100, 5), ("map_probseg", 100, 2)],
)
def test_probability_map_is_never_read_as_labels(tmp_path, name, scale, level_count):
    probability = np.rint(np.clip(1.3 - RADIUS_MM / 14, 0, 1) * level_count) / level_count
    data = probability.astype(np.float32) if scale == 1 else np.rint(probability * scale).astype(np.uint8)
    atlas = read_atlas(save_atlas(tmp_path / f"{name}.nii", data), SPACE)
    assert len(atlas.names) == 1
    assert compute_loads(atlas, X < 0).volume_ml == pytest.approx([probability[X < 0].sum() / 1000], rel=1e-3)


def test_label_map_without_table_is_read_as_labels(tmp_path):
    labels = (1 + (X > 0) + 2 * (Y > 0) + 4 * (Z > 14)) * (RADIUS_MM < 15)
    atlas = read_atlas(save_atlas(tmp_path / "octants.nii", labels.astype(np.uint8)), SPACE)
    assert atlas.names == [f"region {label}" for label in range(1, 9)]


def test_unexamined_region_has_no_load():
    atlas = RegionAtlas.from_labels(SPACE, ["lower", "upper"], 1 + (Z >= 14))
    loads = compute_loads(atlas, Z == 30, unexamined=Z < 16)
    for values in (loads.fraction, loads.volume_ml, loads.max_section_fraction):
        assert np.isnan(values[0]) and values[1] > 0


@pytest.mark.parametrize(
    ("name", "data", "table", "message"),
    [
        ("a_dseg", np.full(GRID.shape, 0.4), None, "not an atlas of labels"),
        ("a", X / 7, None, "negative values"),
        ("a", RADIUS_MM * 100, None, "over the limit of 255"),
        ("a", np.zeros(GRID.shape), None, "no region inside"),
        ("a", np.ones((*GRID.shape, 2)), "1 a\n2 b\n3 c", "3 names, but .* 2 volumes"),
        ("a", np.ones(GRID.shape), "1 a\n1 b", "2 rows with the index 1"),
        ("a", np.ones(GRID.shape), "1 a\nb", "line 2"),
        ("a", np.ones(GRID.shape), "a\t2\nb\t1", "line 1"),
    ],
)
def test_invalid_atlas_is_refused(tmp_path, name, data, table, message):
    if table:
        (tmp_path / f"{name}.txt").write_text(table)
    with pytest.raises(DatasetError, match=message):
        read_atlas(save_atlas(tmp_path / f"{name}.nii", data.astype(np.float32)), SPACE)


def test_stack_without_orientation_is_refused(tmp_path):
    with pytest.raises(DatasetError, match="neither a qform nor an sform"):
        read_atlas(save_atlas(tmp_path / "a.nii", np.ones((4, 4, 4, 2), np.uint8), None), SPACE)


def test_truncated_stack_is_refused(tmp_path):
    path = save_atlas(tmp_path / "a.nii.gz", np.random.default_rng(0).random((*GRID.shape, 3), np.float32))
    path.write_bytes(path.read_bytes()[:-50_000])
    with pytest.raises(DatasetError, match="truncated"):
        read_atlas(path, SPACE)


@pytest.mark.parametrize(
    "text",
    [
        "1\tArea 44\n2\tInsula \n",
        "1|A44|Area 44|7\r\n2|INS|Insula|7\r\n",
        "\ufeffindex,name\n1,Area 44\n\n2,Insula",
        "# lookup table\n1  Area 44   20 30 140 0\n2  Insula  70 130 180 0\n",
        '    1   255    0    0   1  1  1    "Area 44"\n    2     0  255    0   1  1  1    "Insula"\n',
        '"1"\t"Area 44"\n"2"\t"Insula"\n',
        "1.0e+00 Area 44\n2.0e+00 Insula\n",
        "Area 44\nInsula\n",
    ],
)
def test_text_tables_give_same_names(tmp_path, text):
    (tmp_path / "names.txt").write_text(text, "utf-8")
    assert read_region_names(tmp_path / "names.txt") == {1: "Area 44", 2: "Insula"}


def test_duplicate_names_are_made_distinct(tmp_path):
    rows = ["Index\tName\themisphere", "1\tInsula\tR", "2\tInsula\tL", "3\tPons", "4\tGap", "5\tGap"]
    (tmp_path / "names.tsv").write_text("\n".join(rows))
    assert list(read_region_names(tmp_path / "names.tsv").values()) == [
        "Insula R",
        "Insula L",
        "Pons",
        "Gap 4",
        "Gap 5",
    ]


@pytest.mark.parametrize(
    ("file_name", "fallback_name", "expected"),
    [
        ("space-MNI152NLin6Asym_dseg.nii", "MNI152NLin2009cAsym", "MNI152NLin6Asym"),
        ("aal.nii", "MNI152NLin2009cAsym", "MNI152NLin2009cAsym"),
        ("tpl-MNI152NLin2009cSym_dseg.nii", None, SPACE.name),
        ("aal.nii", None, "Default"),
    ],
)
def test_atlas_space_precedence(file_name, fallback_name, expected):
    default = OutputSpace("Default", GRID)
    assert select_atlas_space(Path(file_name), fallback_name, default, {SPACE.name: SPACE}).name == expected


def test_unknown_space_is_refused_unless_grid_matches(tmp_path):
    labels = np.ones(GRID.shape, np.uint8)
    assert select_atlas_space(save_atlas(tmp_path / "tpl-Colin_a.nii", labels), None, SPACE, {}) is SPACE
    with pytest.raises(DatasetError, match="space Colin"):
        select_atlas_space(save_atlas(tmp_path / "tpl-Colin_b.nii", labels[1:]), None, SPACE, {})
    with pytest.raises(OptionError, match="space Colin"):
        select_atlas_space(Path("b.nii"), "Colin", SPACE, {})
