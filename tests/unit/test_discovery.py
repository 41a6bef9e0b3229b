import json

import pytest

from nsaad_bids.bids.dataset import open_dataset
from nsaad_bids.bids.discovery import find_scans
from nsaad_bids.bids.filters import read_filters
from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.errors import DatasetError, NoScansError

VARIED_NAMES = (
    "sub-01_ses-a_acq-fast+thin",
    "sub-01_ses-a_part-mag",
    "sub-01_ses-a_rec-norm",
    "sub-01_ses-a_run-01",
    "sub-01_ses-a_run-2",
    "sub-01_ses-b",
    "sub-1",
)


def build_files(*names, ending="T1w.nii.gz", content=b""):
    directories = [
        "/".join(part for part in name.split("_") if part[:4] in ("sub-", "ses-")) for name in names
    ]
    return {
        f"{directory}/anat/{name}_{ending}": content
        for directory, name in zip(directories, names, strict=True)
    }


def find_names(root, *arguments, **options):
    return [scan.name for scan in find_scans(open_dataset(root), *arguments, **options)]


def write_filters(tmp_path, content):
    (tmp_path / "filter.json").write_text(
        content if isinstance(content, str) else json.dumps(content), "utf-8-sig"
    )
    return read_filters(tmp_path / "filter.json")


def test_each_session_run_and_acquisition_has_its_own_outputs(dataset, tmp_path):
    scans = find_scans(open_dataset(dataset(build_files(*VARIED_NAMES))))
    assert tuple(scan.name for scan in scans) == VARIED_NAMES
    masks = [DerivativePaths(tmp_path, scan).mask.relative_to(tmp_path).as_posix() for scan in scans]
    assert masks[3] == "sub-01/ses-a/anat/sub-01_ses-a_run-01_desc-anomaly_mask.nii.gz"
    assert masks[6] == "sub-1/anat/sub-1_desc-anomaly_mask.nii.gz"


def test_labels_01_and_1_are_different_subjects(dataset):
    root = dataset(build_files(*VARIED_NAMES))
    assert find_names(root, ["1"]) == ["sub-1"]
    assert find_names(root, ["01"], ["b"]) == ["sub-01_ses-b"]


def test_phase_and_contrast_enhanced_scans_are_skipped_with_a_notice(dataset, caplog):
    caplog.set_level("INFO", "nsaad_bids")
    root = dataset(build_files("sub-01", "sub-01_ce-gad", "sub-01_ce-NONE", "sub-01_part-phase"))
    assert find_names(root) == ["sub-01", "sub-01_ce-NONE"]
    assert "sub-01_ce-gad_T1w.nii.gz: it is contrast-enhanced" in caplog.text
    assert "sub-01_part-phase_T1w.nii.gz: it is not a magnitude image" in caplog.text


def test_contrast_agent_is_read_from_inherited_sidecars(dataset, caplog):
    caplog.set_level("INFO", "nsaad_bids")
    enhanced, plain = (json.dumps({"ContrastBolusIngredient": agent}) for agent in ("GADOLINIUM", "NONE"))
    files = build_files("sub-01", "sub-02", "sub-03_acq-post", "sub-04_acq-post", "sub-05")
    files |= {"acq-post_T1w.json": enhanced} | build_files("sub-01", ending="T1w.json", content=enhanced)
    files |= build_files("sub-04_acq-post", ending="T1w.json", content=plain)
    files |= build_files("sub-05", ending="T1w.json", content=enhanced[:-1])
    assert find_names(dataset(files)) == ["sub-02", "sub-04_acq-post", "sub-05"]
    assert "sub-01_T1w.nii.gz: it is contrast-enhanced (ContrastBolusIngredient is GADOLINIUM)" in caplog.text
    assert "sub-05_T1w.json for ContrastBolusIngredient" in caplog.text


def test_unit1_is_selected_unless_a_t1w_has_its_entities(dataset):
    root = dataset(build_files("sub-01", "sub-02", ending="UNIT1.nii.gz") | build_files("sub-02"))
    sources = [scan.source for scan in find_scans(open_dataset(root))]
    assert sources == ["sub-01/anat/sub-01_UNIT1.nii.gz", "sub-02/anat/sub-02_T1w.nii.gz"]


def test_contrasts_are_paired_within_a_session(dataset, tmp_path):
    files = build_files("sub-01_ses-a_run-1", "sub-01_ses-a_run-3", "sub-01_ses-b", "sub-02")
    flairs = ("sub-01_ses-a_run-01", "sub-01_ses-a_run-02", "sub-01_ses-b_ce-gad", "sub-02_space-MNI305")
    files |= build_files(*flairs, ending="FLAIR.nii.gz") | build_files("sub-01_ses-b", ending="T2w.nii")
    root = dataset(files)

    def find_pairs(**options):
        scans = find_scans(open_dataset(root), **{"contrasts": ("FLAIR", "T2w")} | options)
        return [
            [image.path.name.removeprefix("sub-01_") for image in scan.contrasts.values()] for scan in scans
        ]

    first, second = ["ses-a_run-01_FLAIR.nii.gz"], ["ses-a_run-02_FLAIR.nii.gz"]
    assert find_pairs() == [first, second, ["ses-b_T2w.nii"], []]
    assert find_pairs(contrasts=("FLAIR",)) == [first, second, [], []]
    filters = write_filters(tmp_path, {"flair": {"run": 1}, "t2w": {"session": "a"}})
    assert find_pairs(filters=filters) == [first, first, [], []]


def test_only_the_subjects_own_t1w_images_count(dataset):
    others = [
        "derivatives/x/sub-01/anat/sub-01_T1w.nii.gz",
        "sourcedata/sub-02/anat/sub-02_T1w.nii.gz",
        "sub-01/anat/._sub-01_T1w.nii.gz",
        "sub-01/anat/sub-01_T2w.nii.gz",
        "sub-01/anat/sub-01_T1w.json",
    ]
    assert find_names(dataset(build_files("sub-01") | dict.fromkeys(others, b""))) == ["sub-01"]


def test_derivative_dataset_works_as_input(dataset, tmp_path):
    (scan,) = find_scans(
        open_dataset(dataset(build_files("sub-01_space-MNI152NLin2009aSym_res-1_desc-preproc")))
    )
    paths = DerivativePaths(tmp_path, scan)
    assert paths.mask.name == "sub-01_space-MNI152NLin2009aSym_res-1_desc-anomaly_mask.nii.gz"
    assert paths.get_template_path("T", "x").name == "sub-01_space-T_res-template_x"


def test_subject_without_a_usable_scan_is_named(dataset, caplog):
    find_names(dataset(build_files("sub-01") | build_files("sub-02", ending="T1.nii.gz")))
    assert "No T1w scan is selected for sub-02." in caplog.text


@pytest.mark.parametrize("name", ["a [1] b", "é*?", "50%20#1", "a::b", "~"])
def test_any_directory_name_is_accepted(dataset, tmp_path, name):
    root = dataset(build_files("sub-01")).rename(tmp_path / name)
    assert [scan.path for scan in find_scans(open_dataset(root))] == [root / "sub-01/anat/sub-01_T1w.nii.gz"]


def test_dead_link_is_found(dataset):
    root = dataset(build_files("sub-01"))
    (root / "sub-01/anat/sub-01_run-2_T1w.nii.gz").symlink_to("nowhere")
    assert find_names(root) == ["sub-01", "sub-01_run-2"]


def test_only_selected_names_outside_bidsignore_are_validated(dataset):
    root = dataset(build_files("sub-01", "sub-02_coil-head"))
    assert find_names(root, ["01"]) == ["sub-01"]
    with pytest.raises(DatasetError, match=r"sub-02_coil-head_T1w.*--skip-bids-validation"):
        find_names(root)
    assert find_names(root, validate=False) == ["sub-01", "sub-02_coil-head"]
    (root / ".bidsignore").write_text("# Pilot scans\n*_coil-*\n")
    assert find_names(root) == ["sub-01"]


def test_label_without_a_match_is_named(dataset, caplog):
    root = dataset(build_files("sub-01"))
    find_names(root, ["01", "02"])
    assert "sub-02" in caplog.text
    with pytest.raises(NoScansError):
        find_names(root, ["0."])


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"run": 1}, [3]),
        ({"run": 2.0}, [4]),
        ({"run": ["02", "1"]}, [3, 4]),
        ({"run": "*"}, [3, 4]),
        ({"session": None, "datatype": "anat", "suffix": "T1w", "extension": ".nii.gz"}, [6]),
        ({"session": ["b", None]}, [5, 6]),
        ({"acquisition": "fast+thin"}, [0]),
        ({"acq": "acq-fast+thin"}, [0]),
        ({"subject": "1"}, [6]),
    ],
)
def test_filter_selects_by_entity(dataset, tmp_path, query, expected):
    # pybids reads entities from the whole path, so this directory would give every scan a run.
    root = dataset(build_files(*VARIED_NAMES)).rename(tmp_path / "run-1")
    filters = write_filters(tmp_path, {"t1w": query, "bold": {"task": "rest"}})
    assert find_names(root, filters=filters) == [VARIED_NAMES[index] for index in expected]


def test_filter_without_a_t1w_key_selects_all(dataset, tmp_path):
    filters = write_filters(tmp_path, {"bold": {"task": "rest"}})
    assert find_names(dataset(build_files("sub-01")), filters=filters) == ["sub-01"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"t1w": []}', 'one "t1w" object'),
        ('{"t1w": {"aquisition": "x"}}', "aquisition"),
        ('{"t1w": {"run": {"a": 1}}}', '"run" must be'),
        ('{"t1w": {"run": 1,}}', "not valid JSON.*line 1"),
        ("[" * 100_000, "not valid JSON"),
        (" " * 2**20 + "{}", "over the limit of 1 MB"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_filter_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(DatasetError, match=cause):
        write_filters(tmp_path, text)
