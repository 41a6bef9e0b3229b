"""One methods paragraph for the whole cohort, for a paper."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from nsaad_bids.cohort.entries import Cohort, CohortEntry
from nsaad_bids.cohort.ratings import DISPUTED
from nsaad_bids.derivatives.ratings import ACCEPTED, REJECTED, TO_EDIT
from nsaad_bids.derivatives.schema import CONTROL, FAILED, MISSING, REFUSED, ScanRecord
from nsaad_bids.methods.registry import METHODS

UNEXAMINED_STATUSES = {
    REFUSED: "refused by automatic quality control",
    FAILED: "not processed because of an error",
    MISSING: "not yet processed",
    CONTROL: "used as controls to train the model",
}
REVIEW_OUTCOMES = {
    ACCEPTED: "accepted",
    REJECTED: "rejected",
    TO_EDIT: "excluded pending correction",
    DISPUTED: "excluded because the raters disagreed",
}


def format_cohort_methods(cohort: Cohort, space_names: Sequence[str], atlas_spaces: Mapping[str, str]) -> str:
    """Return the paragraph. ``atlas_spaces`` gives the space of each atlas of --atlas, by label."""
    entries = [
        entry for entry in cohort.entries if entry.record.ok or entry.record.status in UNEXAMINED_STATUSES
    ]
    examined = [entry for entry in entries if entry.record.ok]
    included = [entry for entry in examined if entry.included]
    statuses = Counter(entry.record.status for entry in entries)
    outcomes = [f"{len(examined)} examined"]
    outcomes += [
        f"{statuses[key]} {text}"
        for key, text in UNEXAMINED_STATUSES.items()
        if statuses[key] or key == REFUSED
    ]
    sentences = [f"The dataset had {_format_scans(entries)}: {_join(outcomes)}."]
    for description, count in Counter(_describe_detection(entry.record) for entry in examined).most_common():
        scope = "" if count == len(examined) else f" in {_format_count(count, 'scan')}"
        sentences.append(f"Lesions were detected{scope} {description}.")
    sentences += [
        _describe_review(examined),
        f"The final sample was {_format_scans(included)}. Its masks were {_describe_origins(included)}.",
    ]
    if included:
        templates = _join(sorted({entry.record.template for entry in included}))
        others = f", and through template-to-template warps into {_join(space_names)}" if space_names else ""
        sentences.append(
            f"The masks were resampled into the symmetric ICBM 2009 space ({templates}){others}."
        )
        atlases = [
            "the built-in atlas",
            *(f"the {label} atlas ({space})" for label, space in atlas_spaces.items()),
        ]
        sentences.append(
            f"Lesion load was the fraction of each region that a mask covered, in {_join(atlases)}."
        )
    return " ".join(sentences) + "\n"


def _describe_detection(record: ScanRecord) -> str:
    method = METHODS[record.method].display_name if record.method in METHODS else record.method
    model = "the built-in model" if record.builtin_model else "a model trained on healthy controls"
    rate = record.false_alarm_rate
    threshold = f", at a nominal family-wise error rate of {rate:g} for each scan" if rate else ""
    return (
        f"from {_join(record.contrasts)} images with nsaad-bids {record.version} (method: {method}), "
        f"using {model} ({record.model_id}){threshold}"
    )


def _describe_review(entries: Sequence[CohortEntry]) -> str:
    raters = {rating.rater for entry in entries for rating in entry.rating.ratings}
    if not raters:
        return "No mask was rated, and none was rejected."
    reviews = Counter(entry.rating.review for entry in entries)
    outcomes = [
        f"{reviews[key]} {text}" for key, text in REVIEW_OUTCOMES.items() if reviews[key] or key == REJECTED
    ]
    if unrated_count := len(entries) - sum(reviews[key] for key in REVIEW_OUTCOMES):
        outcomes.append(f"{unrated_count} kept without a rating of the final mask")
    return f"The masks were reviewed by {_format_count(len(raters), 'rater')}: {_join(outcomes)}."


def _describe_origins(entries: Sequence[CohortEntry]) -> str:
    origins = Counter("edited" if entry.record.edited else entry.origin for entry in entries)
    parts = [f"automatic in {origins['automatic']}", f"edited by hand in {origins['edited']}"]
    if origins["amended"]:
        parts.append(f"amended by removing or adding whole findings in {origins['amended']}")
    return _join(parts)


def _format_scans(entries: Sequence[CohortEntry]) -> str:
    subject_count = len({entry.scan.subject for entry in entries})
    return f"{_format_count(len(entries), 'scan')} of {_format_count(subject_count, 'participant')}"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _join(items: Iterable[str]) -> str:
    *leading, last = items
    return f"{', '.join(leading)} and {last}" if leading else last
