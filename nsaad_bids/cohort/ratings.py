"""The consensus of the raters on one scan."""

from collections.abc import Sequence
from dataclasses import dataclass

from nsaad_bids.derivatives.ratings import ACCEPTED, REJECTED, UNREVIEWED, Amendments, Rating
from nsaad_bids.derivatives.schema import ScanRecord

LAPSED, EDITED, DISPUTED = "lapsed", "edited", "disputed"


@dataclass(frozen=True)
class ConsensusRating:
    review: str = UNREVIEWED
    dropped: tuple[int, ...] = ()
    added: tuple[int, ...] = ()
    ratings: tuple[Rating, ...] = ()
    """The ratings that decide `review`."""
    all_ratings: tuple[Rating, ...] = ()
    """Every rating of this scan's present input."""

    @property
    def included(self) -> bool:
        return self.review in (ACCEPTED, UNREVIEWED, LAPSED, EDITED)

    @property
    def amendments(self) -> Amendments:
        return self.dropped, self.added

    @property
    def is_amended(self) -> bool:
        return any(self.amendments)

    def __str__(self) -> str:
        return "; ".join(map(str, self.ratings))


def compute_consensus(record: ScanRecord, ratings: Sequence[Rating]) -> ConsensusRating:
    """Combine each rater's latest rating of the present mask. They must all agree.

    If only earlier masks were rated, a rejection still holds, and any other rating has lapsed.
    """
    all_ratings = tuple(rating for rating in ratings if rating.is_for_input(record))
    if current := _select_effective([rating for rating in all_ratings if rating.is_current(record)]):
        if len({(rating.mark, rating.amendments) for rating in current}) > 1:
            return ConsensusRating(DISPUTED, (), (), current, all_ratings)
        return ConsensusRating(current[0].mark, *current[0].amendments, current, all_ratings)
    earlier = _select_effective(all_ratings)
    marks = {rating.mark for rating in earlier}
    if REJECTED in marks:
        review = REJECTED if len(marks) == 1 else DISPUTED
    else:
        review = UNREVIEWED if not marks else EDITED if record.edited else LAPSED
    return ConsensusRating(review, (), (), earlier, all_ratings)


def _select_effective(ratings: Sequence[Rating]) -> tuple[Rating, ...]:
    """Return each rater's latest rating unless it is a withdrawal, from the last settling one onward."""
    latest_times = {rating.rater: rating.time for rating in sorted(ratings, key=lambda rating: rating.time)}
    latest = [rating for rating in ratings if rating.time == latest_times[rating.rater]]
    latest = [rating for rating in latest if rating.mark != UNREVIEWED]
    if settling_times := [rating.time for rating in latest if rating.settles]:
        latest = [rating for rating in latest if rating.time >= max(settling_times)]
    return tuple(latest)
