"""The list of scans and the ratings, in the self-contained page and in the served page."""

import json
import random
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from playwright.sync_api import expect

from nsaad_bids.cohort.ratings import compute_consensus
from nsaad_bids.derivatives.ratings import MARKS, Rating
from nsaad_bids.derivatives.schema import ScanRecord
from nsaad_bids.reports.cohort import render_cohort_page
from tests.browser.conftest import press_keys, wait_until
from tests.fixtures.cohort import MARKUP

PARTICIPANTS = f"""participant_id\tarm\tsex\tsite
sub-01\t1\tmale\t{MARKUP}
sub-02\t10\tfemale\tNew York
sub-03\t2\tmale\tNew York
"""
_processed_roots = []


@pytest.fixture
def study(rendered_study, tmp_path_factory):
    """sub-01 and sub-02 have finding 1 (8 ml) and candidate 2 (2 ml). sub-03 has only candidate 1."""
    if not _processed_roots:
        (rendered_study.bids / "participants.tsv").write_text(PARTICIPANTS)
        rendered_study.run("participant", "--report-columns", "arm", "sex", "site")
        _processed_roots.append(tmp_path_factory.mktemp("processed"))
        shutil.copytree(rendered_study.root, _processed_roots[0], dirs_exist_ok=True)
    shutil.copytree(_processed_roots[0], rendered_study.root, dirs_exist_ok=True)
    return rendered_study


class Review:
    """Opens the review page as a rater, and brings the ratings into the output directory."""

    def __init__(self, study, open_page, server):
        self.study, self.open_page, self.server = study, open_page, server

    def open(self, rater):
        return self.open_page(self.server.url if self.server else self.study.out / "summary.html", rater)

    def apply_ratings(self, page):
        if self.server:
            return page.wait_for_selector("#save-status[data-status=saved]")
        with page.expect_download() as download:
            press_keys(page, "s")
        path = self.study.root / download.value.suggested_filename
        download.value.save_as(path)
        self.study.run("summary", "--review", path)
        return path

    def wait_for_reviews(self, *expected):
        wait_until(lambda: tuple(row.get("review") for row in self.study.read_table().values()) == expected)


@pytest.fixture(params=["static", "served"])
def review(request, study, open_page, start_server):
    return Review(study, open_page, start_server(study) if request.param == "served" else None)


def get_listed_scans(page):
    return page.locator("#rows [data-scan]").evaluate_all("rows => rows.map((row) => row.dataset.scan)")


def get_rating_cells(page):
    return page.locator("#rows [data-scan] td:last-child")


def test_list_filters_by_exact_values_and_sorts_by_shown_columns(review):
    page = review.open("Ann")
    assert page.inner_text(".result") == "3 scans: 2 with findings, 1 with none."
    for text, expected in {
        "arm=1": ["sub-01"],
        "male": ["sub-01", "sub-03"],
        'site="new york" male': ["sub-03"],
        "b-02": ["sub-02"],
        "nobody": [],
    }.items():
        page.fill("#search", text)
        assert get_listed_scans(page) == expected
    assert "No scan matches" in page.inner_text("#detail")
    press_keys(page, "Escape")
    assert page.input_value("#search") == "" and len(get_listed_scans(page)) == 3

    page.click("#columns summary")
    page.get_by_label("arm").check()
    page.get_by_label("site").check()
    page.click(".result")
    page.click("th[data-title=arm] button")
    assert get_listed_scans(page) == ["sub-01", "sub-03", "sub-02"]
    page.click("th[data-title=arm] button")
    assert get_listed_scans(page) == ["sub-02", "sub-03", "sub-01"]
    page.select_option("#group", "site")
    assert page.locator("#groups td:first-child").all_inner_texts() == [MARKUP, "New York"]
    assert MARKUP in page.text_content("[data-scan=sub-01]") and not page.locator("img").count()

    page.click("#search")
    page.evaluate("scrollTo(0, 0)")
    page.click("[data-scan=sub-02]")
    page.add_style_tag(content="#detail { max-height: 200px }")
    page.wait_for_selector(".card")
    assert page.eval_on_selector("#detail", "pane => (pane.scrollTop = 40, pane.scrollTop)") == 40
    press_keys(page, "j")
    page.wait_for_selector("#detail:has(h3:text('sub-03')) .card")
    assert page.eval_on_selector("#detail", "pane => pane.scrollTop") == 0


@pytest.mark.parametrize("uses_mouse", [False, True])
def test_enter_after_dropping_a_finding_opens_the_scan(review, uses_mouse):
    page = review.open("Ann")
    card = page.locator(".card[data-label='1']")
    card.wait_for()
    card.click() if uses_mouse else press_keys(page, "1")
    if review.server:
        press_keys(page, "Enter")
        page.wait_for_selector("#editor[data-scan=sub-01]")
        press_keys(page, "Escape")
    else:
        with page.expect_popup() as popup:
            press_keys(page, "Enter")
        popup.value.wait_for_url("**/sub-01.html#sub-01")
    expect(card).to_contain_text("Dropped")


def test_applied_ratings_are_the_final_state_in_another_browser(review, study, open_page):
    page = review.open('=Ann "A"')
    page.wait_for_selector(".card")
    press_keys(page, "1", "2", "j", "r", "e", "k", "j", "u")
    if review.server:
        review.apply_ratings(page)
    page.reload()
    expect(get_rating_cells(page)).to_have_text(["amended", "rejected", ""])
    review.apply_ratings(page)
    review.wait_for_reviews("accepted", "rejected", "unreviewed")
    assert "\t=" not in (study.out / "summary_marks.tsv").read_text()
    wait_until(lambda: "After review" in (study.out / "sub-01.html").read_text())
    assert study.read_mask("sub-01", "final").sum() == 2

    other = review.open("Bo")
    assert other.inner_text("#progress") == "2 of 3 rated"
    assert other.locator("[data-scan=sub-01] td").all_inner_texts()[3:5] == ["right", "2.0"]
    expect(other.locator(".card b")).to_have_text(["Dropped 1", "Added 2"])
    assert other.locator(".strip path.dropped").count()
    for name, expected in {"Rejected": ["sub-02"], "Not rated": ["sub-03"]}.items():
        other.select_option("#show", name)
        assert get_listed_scans(other) == expected

    subject = open_page(study.out / "sub-01.html")
    assert subject.inner_text(".result") == "After review: 1 finding on the right, 2.0 ml."
    assert subject.locator(".findings td:first-child").all_inner_texts() == ["Dropped 1", "Added 2"]
    assert subject.locator("path.dropped").count() and not subject.locator("path.finding").count()

    # The first rater continues elsewhere, and disagrees with nobody.
    continued = review.open('=Ann "A"')
    continued.wait_for_selector(".card")
    press_keys(continued, "1")
    expect(get_rating_cells(continued).first).to_have_text("amended")
    assert continued.inner_text("#detail .lead").startswith("2 findings, 10.0 ml")


def test_dispute_is_shown_filtered_and_settled(review):
    first, second = review.open("Ann"), review.open("Bo")
    press_keys(first, "a")
    review.apply_ratings(first)
    press_keys(second, "r")
    review.apply_ratings(second)
    review.wait_for_reviews("disputed", "unreviewed", "unreviewed")
    if not review.server:
        first.reload()
    expect(first.locator("[data-scan=sub-01] td:last-child")).to_have_text("disputed")
    first.select_option("#show", "Disputed")
    assert get_listed_scans(first) == ["sub-01"]
    first.locator(".dispute li", has_text="Ann: accepted").get_by_role("button").click()
    expect(get_rating_cells(first)).to_have_text(["accepted"])
    review.apply_ratings(first)
    review.wait_for_reviews("accepted", "unreviewed", "unreviewed")


def test_clearing_ratings_asks_for_the_next_raters_name(study, open_page):
    review = Review(study, open_page, None)
    page = review.open("Ann")
    press_keys(page, "a")
    page.click("#clear")
    assert page.input_value("#rater") == "" and page.inner_text("#progress") == "0 of 3 rated"
    page.keyboard.type("Bo\n")
    press_keys(page, "r")
    path = review.apply_ratings(page)
    assert path.name == "review_Bo.tsv" and study.read_table()["sub-02"]["marks"] == "Bo: rejected"


def test_ratings_stored_by_release_0_1_load_and_follow_an_edit(study, open_page):
    page = open_page(study.out / "summary.html")
    for scan in ("sub-01", "sub-02", "sub-03"):
        sidecar = study.read_sidecar(scan)
        rating = {"mark": "accepted", "dropped": [], "added": [], "marked_at": "2026-01-01T10:00:00.000Z"}
        rating["mask_checksum"] = "0" * 64 if scan == "sub-03" else sidecar["MaskChecksum"]
        rating["outlines_checksum"] = sidecar["OutlinesChecksum"]
        script = "([scan, text]) => localStorage.setItem(`nsaad-bids ${location.pathname} ${scan}`, text)"
        page.evaluate(script, [scan, json.dumps(rating)])
    study.edit_mask("sub-02", lambda mask: np.roll(mask, 1, axis=0))
    study.run("summary")
    page.reload()
    assert get_listed_scans(page) == ["sub-02", "sub-03", "sub-01"]
    assert get_rating_cells(page).all_inner_texts() == ["edited", "lapsed", "accepted"]
    assert page.inner_text("#progress") == "1 of 3 rated" and page.locator(".strip path.finding").count()
    path = Review(study, open_page, None).apply_ratings(page)
    assert path.read_text().startswith(
        "scan\trater\tmark\tdropped\tadded\tmarked_at\tmask_checksum\toutlines_c"
    )
    assert [row["review"] for row in study.read_table().values()] == ["accepted", "edited", "lapsed"]


def test_page_predicts_the_consensus_that_summary_computes(study, open_page):
    generator, cases, expected = random.Random(0), [], []
    for _ in range(500):
        record = ScanRecord(
            status="ok", mask_checksum="a", outlines_checksum="a", edited=generator.choice([None, "in place"])
        )
        ratings = []
        for second in generator.sample(range(10), generator.randrange(6)):
            mark = generator.choice([*MARKS, "accepted"])
            dropped = generator.choice([(), (), (1,)]) if mark == "accepted" else ()
            time, checksums = f"2026-01-01T10:00:0{second}Z", generator.choices("aaab", k=2)
            settles = generator.random() < 0.2
            ratings.append(
                Rating("", generator.choice("XYZ"), mark, dropped, (), time, *checksums, "", settles)
            )
        consensus = compute_consensus(record, ratings)
        expected.append([consensus.review, list(consensus.dropped)])
        cases.append([list(map(asdict, ratings)), asdict(record)])
    script = """async (cases) => {
      const { computeConsensus } = await import("#ratings");
      const states = JSON.parse(cases).map((each) => computeConsensus(...each));
      return states.map(({ review, dropped }) => [review, dropped]);
    }"""
    assert len({review for review, _ in expected}) == 7
    assert open_page(study.out / "summary.html").evaluate(script, json.dumps(cases)) == expected


def test_two_thousand_scans_keep_few_rows_in_the_page(study, open_page):
    scan = json.loads(open_page(study.out / "summary.html").text_content("#scans"))[0]
    scans = [
        scan | {"scan": f"sub-{index}", "groups": {"age": str(20 + index % 60)}} for index in range(2000)
    ]
    scans[1500]["qc_warnings"] = ["The tissue contrast is weak."]
    scans[7] |= {"truth_ml": 9.0, "dice": 0.5, "detected": True}
    details = [{"findings": [], "overview": []}] * len(scans)
    (study.out / "large.html").write_text(render_cohort_page(scans, [], [], [], details=details), "utf-8")
    page = open_page(study.out / "large.html")
    assert get_listed_scans(page)[:2] == ["sub-1500", "sub-0"] and len(get_listed_scans(page)) < 50
    page.evaluate("document.querySelector('#rows').scrollTop = 1e6")
    page.click("[data-scan=sub-1999]")
    press_keys(page, "ArrowUp", "r")
    assert page.inner_text("[data-scan=sub-1998] td:last-child") == "rejected"
    assert len(get_listed_scans(page)) < 50
    page.select_option("#group", "age")
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#groups tbody tr").all()]
    assert [row[0] for row in rows] == ["20 to 34", "35 to 49", "50 to 64", "65 to 79"]
    assert rows[0][-2:] == ["1 of 1", "0.50"] and "Detected 1 of 1 true lesion" in page.inner_text(
        ".headline"
    )
    page.locator("section:has(> h4:text('Dice against')) circle").dispatch_event("click")
    assert page.inner_text("#detail h3") == "sub-7"
