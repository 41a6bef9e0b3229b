import pytest
from hypothesis import given
from hypothesis import strategies as st

from nsaad_bids.cohort.ratings import compute_consensus
from nsaad_bids.derivatives.ratings import MARKS, Rating, read_stored_ratings, store_ratings
from nsaad_bids.derivatives.schema import ScanRecord

MASK, OTHER_MASK = "a" * 64, "b" * 64
RECORD = ScanRecord(status="ok", mask_checksum=MASK, outlines_checksum="c" * 64, input_checksum="d" * 64)


def build_rating(rater, mark, hour, mask=MASK, settles=False):
    return Rating("sub-01", rater, mark, (), (), f"2026-01-01T{hour:02d}:00:00Z", mask, "", settles=settles)


@pytest.mark.parametrize(
    ("ratings", "expected"),
    [
        ([("Ann", "accepted", 1), ("Bo", "rejected", 2)], "disputed"),
        ([("Ann", "accepted", 1), ("Bo", "rejected", 2), ("Bo", "unreviewed", 3)], "accepted"),
        ([("Ann", "accepted", 1), ("Ann", "unreviewed", 2)], "unreviewed"),
        ([("Ann", "accepted", 1), ("Bo", "rejected", 2), ("Cy", "edit", 3, MASK, True)], "edit"),
        ([("Cy", "edit", 3, MASK, True), ("Bo", "rejected", 4)], "disputed"),
        ([("Ann", "accepted", 1, OTHER_MASK)], "lapsed"),
        ([("Ann", "rejected", 1, OTHER_MASK)], "rejected"),
        ([("Ann", "rejected", 1, OTHER_MASK), ("Bo", "accepted", 1, OTHER_MASK)], "disputed"),
        ([("Ann", "rejected", 1, OTHER_MASK), ("Bo", "accepted", 2)], "accepted"),
    ],
)
def test_consensus(ratings, expected):
    assert compute_consensus(RECORD, [build_rating(*rating) for rating in ratings]).review == expected


def test_times_are_compared_across_time_zones():
    earlier = Rating("sub-01", "Ann", "rejected", (), (), "2026-01-01T11:00:00+02:00", MASK, "")
    assert compute_consensus(RECORD, [earlier, build_rating("Ann", "accepted", 10)]).review == "accepted"


RATINGS = st.builds(
    build_rating,
    st.sampled_from(["Ann", "Bø", 'C "D"']),
    st.sampled_from(MARKS),
    st.integers(0, 3),
    st.sampled_from([MASK, OTHER_MASK]),
    st.booleans(),
)


@given(st.lists(RATINGS, min_size=1, max_size=6), st.randoms())
def test_merging_is_independent_of_order_and_repetition(tmp_path_factory, ratings, rng):
    directory = tmp_path_factory.mktemp("out")
    for rating in rng.sample(ratings * 2, 2 * len(ratings)):
        store_ratings(directory, [rating], {})
    stored = read_stored_ratings(directory)["sub-01"]
    assert sorted(stored, key=repr) == sorted(set(ratings), key=repr)
    assert compute_consensus(RECORD, stored).review == compute_consensus(RECORD, ratings).review
