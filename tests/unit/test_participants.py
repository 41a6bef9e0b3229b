import pytest

from nsaad_bids.bids.participants import select_control_labels
from nsaad_bids.errors import DatasetError, NoScansError
from nsaad_bids.tabular import MAX_TABLE_BYTES, read_table, serialize_table

CLEAN = "participant_id\tgroup\tsite\nsub-01\tcontrol\tx\nsub-1\tpatient\tx\nsub-Ab\tcontrol\ty\n"


@pytest.fixture
def controls(tmp_path):
    def select_controls(content, rule="group=control"):
        (tmp_path / "participants.tsv").write_bytes(content.encode() if isinstance(content, str) else content)
        return select_control_labels(tmp_path, rule, {"01", "1", "Ab"})

    return select_controls


SAVED_TABLES = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper(),
    "padding": CLEAN.replace("\t", " \t\u00a0"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\t\t\n\n"),
    "empty columns": CLEAN.replace("\n", "\t\t\n"),
    "no prefix": CLEAN.replace("sub-", ""),
    "quoted": CLEAN.replace("control", '"control"'),
    "header in words": CLEAN.replace("participant_id", "Participant ID"),
    "title": "Our study\n" + CLEAN,
    "a row for each session": CLEAN + "01\tControl\tz\n",
    "line break in a quoted cell": CLEAN.replace("\tx\n", '\t"a\nb"\n'),
    "quotation mark inside a cell": CLEAN.replace("\tx\n", "\t5'10\"\n"),
    "short row": CLEAN.replace("\ty", ""),
}


@pytest.mark.parametrize("text", SAVED_TABLES.values(), ids=SAVED_TABLES)
def test_table_is_read_as_spreadsheets_save_it(controls, text):
    assert controls(text) == {"01", "Ab"}


def test_rule_accepts_numeric_groups_and_several_values(controls):
    text = "participant_id\tDX_GROUP\n01\t2\n1\t2.0\nAb\t1\n"
    assert controls(text, "dx_group=2") == {"01", "1"}
    assert controls(text, "DX_GROUP=1, 2") == {"01", "1", "Ab"}


def test_accents_match_however_they_are_encoded(controls):
    text = "participant_id\tgroup\n01\tt\u00e9moin\n1\tte\u0301moin\n"
    assert controls(text, "group=T\u00c9MOIN") == {"01", "1"}


def test_mistyped_control_is_logged(controls, caplog):
    caplog.set_level("INFO", "nsaad_bids")
    assert controls(CLEAN.replace("control", "contrl", 1)) == {"Ab"}
    assert "contrl (1), patient (1)" in caplog.text


INVALID_TABLES = {
    "sub-01 more than once, with group control and patient": CLEAN + "01\tpatient\tx\n",
    "not tab-separated": CLEAN.replace("\t", ","),
    "no participant_id column": CLEAN.replace("participant_id", "id"),
    "two columns named group": CLEAN.replace("site", "Group"),
    "line 3: more cells": CLEAN.replace("patient", "patient\tcontrol"),
    "line 3: a quotation mark": CLEAN.replace("patient", '"patient'),
    "line 2: a quotation mark is unpaired": CLEAN.replace("\tx\n", '\t"\n'),
    "line 4: a quotation mark": CLEAN.replace("control\ty", '"\t"'),
    "a row with group=control and no participant_id": CLEAN.replace("sub-01", ""),
    "not UTF-8": CLEAN.encode("utf-16"),
}


@pytest.mark.parametrize("cause", INVALID_TABLES)
def test_ambiguous_table_is_refused_by_name(controls, cause):
    with pytest.raises(DatasetError, match=rf"participants\.tsv.*{cause}"):
        controls(INVALID_TABLES[cause])


def test_no_match_lists_the_columns_and_values(controls, caplog):
    caplog.set_level("INFO", "nsaad_bids")
    with pytest.raises(NoScansError, match="has group=control"):
        controls(CLEAN.replace("control", "healthy"))
    assert "group (healthy, patient); site (x, y)" in caplog.text


def test_oversized_table_is_not_read(tmp_path):
    with (tmp_path / "participants.tsv").open("wb") as file:
        file.truncate(1000 * MAX_TABLE_BYTES)
    with pytest.raises(DatasetError, match="over the limit of 32 MB"):
        select_control_labels(tmp_path, "group=control", ())


def test_table_escapes_formulas(tmp_path):
    cells = ["=1+1", "@A1", " -2+3", "a\tb\nc", 'say "x"', -1.5, "-3", None]
    (tmp_path / "table.tsv").write_text(serialize_table(["cell"], [{"cell": cell} for cell in cells]))
    actual = [row["cell"] for row in read_table(tmp_path / "table.tsv", "cell")]
    assert actual == ["'=1+1", "'@A1", "'-2+3", "a b c", 'say "x"', "-1.5", "-3", "n/a"]
