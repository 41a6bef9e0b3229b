from nsaad_bids.demo.main import main
from nsaad_bids.tabular import read_table


def test_demo_detects_and_lateralizes_each_lesion(tmp_path, capfd):
    out = tmp_path / "démo 1" / "out"
    assert main([str(out.parent)]) == 0
    assert capfd.readouterr().err.splitlines()[-1] == f"Open {out / 'summary.html'}"
    assert (out / "summary.html").exists()
    rows = {row["participant_id"]: row for row in read_table(out / "summary.tsv", "participant_id")}
    for subject, side in (("sub-left", "left"), ("sub-right", "right"), ("sub-small", "left")):
        assert (rows[subject]["detected"], rows[subject]["side"]) == ("true", side)
    assert rows["sub-healthy"]["n_findings"] == "0"

    assert main([str(out.parent), "--dataset-only"]) == 0


def test_demo_refuses_directory_with_other_files(tmp_path, capfd):
    description = tmp_path / "bids" / "dataset_description.json"
    description.parent.mkdir()
    description.write_text('{"Name": "My study"}')
    assert main([str(tmp_path)]) == 2
    assert "holds other files" in capfd.readouterr().err
    assert description.read_text() == '{"Name": "My study"}'
    assert set(tmp_path.rglob("*")) == {description.parent, description}


def test_demo_reports_unwritable_directory(tmp_path, capfd):
    (tmp_path / "file").touch()
    assert main([str(tmp_path / "file")]) == 73
    assert f"cannot write {tmp_path / 'file'}" in capfd.readouterr().err
