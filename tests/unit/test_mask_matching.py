import pytest

from nsaad_bids.bids.entities import build_scan
from nsaad_bids.bids.masks import find_masks
from nsaad_bids.errors import DatasetError

SOURCES = (
    "sub-01/anat/sub-01_run-01_T1w.nii.gz",
    "sub-02/ses-a/anat/sub-02_ses-a_T1w.nii.gz",
    "sub-02/ses-b/anat/sub-02_ses-b_T1w.nii.gz",
)
OTHER_MASK = "sub-02_ses-b_desc-lesion_mask.nii.gz"


@pytest.fixture
def match_masks(tmp_path):
    def match(*names):
        for name in (*names, OTHER_MASK):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text('{"Type": "Brain"}')
        masks = find_masks(tmp_path, [build_scan(tmp_path, source) for source in SOURCES])
        assert masks.pop("sub-02_ses-b") == tmp_path / OTHER_MASK
        return {scan: path.relative_to(tmp_path).as_posix() for scan, path in masks.items()}

    return match


@pytest.mark.parametrize(
    "name",
    [
        "sub-01_run-01_desc-lesion_mask.nii.gz",
        "sub-01_run-1_label-lesion_roi.nii",
        "sub-01_space-orig_label-L_desc-T1lesion_mask.nii.gz",
        "sub-01_label-L_mask.nii.gz",
        "sub-01_label-tumor_mask.nii.gz",
        "sub-01_desc-corrected_mask.nii.gz",
        "sub-01_label-lesion_desc-rater1_mask.nii.gz",
        "sub-01_space-T2w_desc-lesion_mask.nii.gz",
        "sub-01_T1w_seg.nii.gz",
        "sub-01_FLAIR_lesion.nii.gz",
        "rater/sub-01/anat/lesion_mask.nii.gz",
    ],
)
def test_lesion_mask_is_matched_to_its_scan(match_masks, caplog, name):
    assert match_masks(name) == {"sub-01_run-01": name}
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("sub-01_desc-nonlesion_mask.nii.gz", "`nonlesion` does not describe a lesion"),
        ("sub-01_desc-perilesional_mask.nii.gz", "does not describe a lesion"),
        ("sub-01_desc-brain_mask.nii.gz", "does not describe a lesion"),
        ("sub-01_label-brain_desc-manual_mask.nii.gz", "does not describe a lesion"),
        ("sub-01_label-L_desc-hippocampus_mask.nii.gz", "does not describe a lesion"),
        ("sub-01_T1w.nii.gz", "its name does not end in _mask"),
        ("sub-01_mask.nrrd", "it is not a NIfTI file"),
        ("sub-01_run-2_mask.nii.gz", "its subject has sub-01_run-01"),
        ("sub-01_space-MNI152NLin6Asym_mask.nii.gz", "no scan has its entities"),
        ("sub-1_mask.nii.gz", "its subject has no scan"),
        ("drawing_mask.nii.gz", "its subject has no scan"),
    ],
)
def test_other_file_is_named_with_the_reason(match_masks, caplog, name, reason):
    assert match_masks(name) == {}
    assert name in caplog.text and reason in caplog.text


def test_sidecar_type_overrides_the_name(match_masks, caplog):
    assert match_masks("sub-01_mask.nii.gz", "sub-01_mask.json") == {}
    assert "its sidecar has the Type Brain" in caplog.text


def test_mask_is_preferred_to_a_segmentation(match_masks, caplog):
    assert match_masks("sub-01_mask.nii.gz", "sub-01_dseg.nii.gz") == {"sub-01_run-01": "sub-01_mask.nii.gz"}
    assert "sub-01_dseg.nii.gz: sub-01_mask.nii.gz is the mask" in caplog.text


def test_session_comes_from_the_directory(match_masks):
    assert list(match_masks("sub-02/ses-a/sub-02_mask.nii.gz")) == ["sub-02_ses-a"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["sub-02_mask.nii.gz"], "could belong to sub-02_ses-a or sub-02_ses-b"),
        (
            ["sub-01_desc-lesion_mask.nii.gz", "sub-01_desc-corrected_mask.nii.gz"],
            "both masks of sub-01_run-01",
        ),
    ],
)
def test_ambiguity_is_refused(match_masks, names, message):
    with pytest.raises(DatasetError, match=message):
        match_masks(*names)
