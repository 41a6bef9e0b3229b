"""The columns of the cohort's tables, in order, as their JSON files describe them."""

import re
from collections.abc import Collection, Iterable, Sequence

from nsaad_bids.bids.entities import Scan
from nsaad_bids.derivatives.schema import Columns


def describe_columns(**descriptions: str) -> Columns:
    return {
        name: {"Description": text, **({"Units": "mL"} if name.endswith("_ml") else {})}
        for name, text in descriptions.items()
    }


WARNING_COLUMNS = describe_columns(doubts="Quality warnings, and other reasons for a closer review")
CONTRAST_COLUMNS = describe_columns(contrasts="The images that the detection used, such as T1w+FLAIR")
RESULT_COLUMNS = (
    describe_columns(
        status="ok, refused, failed, missing (it has no current result), control (the model was trained on "
        "it), orphaned (its input is gone) or no_t1w (the subject has no selected scan)",
        n_findings="The number of findings in desc-anomaly_mask",
        side="left, right or both",
        volume_ml="The volume of desc-anomaly_mask in native space",
        brain_ml="The volume of the cerebrum, cerebellum and brainstem in native space",
        score="The scan's highest anomaly score. Higher is more abnormal",
        p_value="The fraction of healthy scans expected to score at least as high",
        edited="Whether the mask was drawn or corrected by hand",
        match="The correlation of the registered brain's detail with the template's",
        contrast="White matter's intensity minus the ventricles', as a fraction of white matter's",
        coverage="The fraction of the brain that was examined",
        model_id="The model that the scan was compared with",
        reason="Why the scan has no mask",
    )
    | WARNING_COLUMNS
    | CONTRAST_COLUMNS
)
TRUTH_COLUMNS = describe_columns(
    detected="Whether the automatic mask covers at least 15% of the true lesion. False if refused or failed",
    dice="The Dice coefficient of the automatic mask and the true lesion. 0 if refused or failed",
    truth_ml="The volume of the true lesion",
    volume_error_ml="The automatic mask's volume minus the true lesion's",
)
REVIEW_COLUMNS = describe_columns(
    review="accepted, edit, rejected, disputed (the raters disagree), edited (corrected since it was rated), "
    "lapsed (computed again since it was rated) or unreviewed",
    marks="Each rater's rating",
)
FINAL_COLUMNS = (
    REVIEW_COLUMNS
    | describe_columns(
        origin="automatic, amended (a finding dropped or a candidate added in review) or edited (by hand)",
        volume_ml="The volume of the final mask in native space",
        template_volume_ml="The volume of the final mask in the model's template space",
        native_mask="The final mask on the scan's grid, as a path within the output directory",
        template_mask="The final mask on the grid of the model's template",
        automatic_volume_ml="The volume of desc-automatic_mask",
        added_ml="The volume that edits and amendments added to the automatic mask",
        removed_ml="The volume that edits and amendments removed from the automatic mask",
        automatic_dice="The Dice coefficient of the final and the automatic mask. 1 if both are empty",
    )
    | CONTRAST_COLUMNS
    | WARNING_COLUMNS
)


def build_identity_columns(scans: Iterable[Scan]) -> Columns:
    entities = {key: f"The {key} entity of the scan's name" for scan in scans for key in scan.entities}
    entities.pop("sub", None)
    return describe_columns(
        **{"participant_id": "The subject", **entities, "scan": "All the scan's entities"}
    )


def build_identity_cells(scan: Scan) -> dict[str, str]:
    return scan.entities | {"participant_id": scan.subject, "scan": scan.name}


def build_region_column_names(names: Sequence[str], reserved: Collection[str]) -> list[str]:
    """Return a unique column name for each region, which is an identifier in R and pandas."""
    columns: dict[str, None] = {}
    for name in names:
        column = base = re.sub(r"^(?=\d|$)", "region_", re.sub(r"[\W_]+", "_", name).strip("_").lower())
        count = 1
        while column in columns or column in reserved:
            count += 1
            column = f"{base}_{count}"
        columns[column] = None
    return list(columns)
