"""The review server's access control and input validation, over HTTP."""

import gzip
import json
import signal
from http.client import HTTPConnection

import pytest

from nsaad_bids.reports.server import MAX_BODY_BYTES
from tests.fixtures.stub_detector import SCAN_GRID


def send_request(server, path, method="GET", body=None, *, token=None, **headers):
    """Return the status and the content. A header whose value is None is omitted."""
    host = headers.get("Host", f"127.0.0.1:{server.port}")
    headers = {"Host": host, "Origin": f"http://{host}", "Content-Type": "application/json"} | headers
    connection = HTTPConnection("127.0.0.1", server.port)
    prefix = f"/{server.token}" if token is None else token
    content = body if body is None or isinstance(body, bytes) else json.dumps(body)
    connection.request(
        method, f"{prefix}/{path}", content, {k: v for k, v in headers.items() if v is not None}
    )
    response = connection.getresponse()
    result = response.status, response.read()
    connection.close()
    return result


def build_edit(study, **changes):
    checksum = study.read_sidecar("sub-01")["MaskChecksum"]
    return {"rater": "Ann", "runs": [900, 902], "expected_checksum": checksum} | changes


def build_rating(study, **changes):
    sidecar = study.read_sidecar("sub-01")
    return {
        "rater": "Ann",
        "mark": "accepted",
        "dropped": [],
        "added": [],
        "marked_at": "2026-01-01T10:00:00.000Z",
        "mask_checksum": sidecar["MaskChecksum"],
        "outlines_checksum": sidecar["OutlinesChecksum"],
        "input_checksum": "",
        "settles": False,
    } | changes


def test_requests_without_token_or_from_another_site_are_refused(study, start_server):
    server, original = start_server(study), study.get_path("sub-01").read_bytes()
    assert server.host == "127.0.0.1" and len(server.token) >= 32
    requests = [
        ("summary.html", "GET", None),
        ("api/scans/sub-01/volumes/T1w", "GET", None),
        ("api/scans/sub-01/mask", "PUT", build_edit(study)),
    ]
    for request in requests:
        for token in ("", "/wrong", f"/{server.token[:-1]}", "/%C3%A9"):
            assert send_request(server, *request, token=token)[0] == 403
        for origin in ("http://other.example", "null", f"http://127.0.0.1:{server.port + 1}"):
            assert send_request(server, *request, Origin=origin)[0] == 403
        for host in ("other.example", f"localhost.other.example:{server.port}"):
            assert send_request(server, *request, Host=host)[0] == 400
    assert send_request(server, *requests[2], Origin=None)[0] == 403
    assert study.get_path("sub-01").read_bytes() == original

    # The local end of an SSH tunnel may have another port.
    for request in requests:
        assert send_request(server, *request, Host="localhost:9000")[0] == 200
    assert study.read_mask("sub-01").sum() == 2


def test_only_the_cohorts_files_are_served(study, start_server):
    (study.out / "notes.txt").write_text("private")
    (study.root / "outside.html").write_text("private")
    server = start_server(study)
    for name in ("summary.tsv", "sub-01.html"):
        assert send_request(server, name) == (200, (study.out / name).read_bytes())
    voxels = gzip.decompress(send_request(server, "api/scans/sub-01/volumes/T1w")[1])
    assert len(voxels) == SCAN_GRID.shape[0] * SCAN_GRID.shape[1] * SCAN_GRID.shape[2]
    for path in (
        *("notes.txt", "../outside.html", "..%2Foutside.html", "logs/summary.json", "sub-09.html"),
        *("api/scans/sub-09/scene", "api/scans/../scene", "api/scans/sub-01/volumes/.."),
    ):
        assert send_request(server, path)[0] == 404, path


def test_invalid_and_oversized_bodies_change_nothing(study, start_server):
    server, original = start_server(study), study.get_path("sub-01").read_bytes()
    mask_path, rating_path = "api/scans/sub-01/mask", "api/scans/sub-01/ratings"
    assert (
        send_request(server, mask_path, "PUT", b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    )
    invalid_runs = ([1], [5, 2], [-1, 3], [0, 10**9], [0.5, 2], "12")
    for body in (
        b"{",
        [],
        build_edit(study, rater=" "),
        *(build_edit(study, runs=runs) for runs in invalid_runs),
    ):
        status, content = send_request(server, mask_path, "PUT", body)
        assert status == 400 and json.loads(content)["error"], body
    for changes in (
        {"mark": "good"},
        {"dropped": [7]},
        {"added": ["2"]},
        {"marked_at": "today"},
        {"rater": ""},
    ):
        assert send_request(server, rating_path, "POST", build_rating(study, **changes))[0] == 400, changes
    assert send_request(server, rating_path, "POST", build_rating(study, mask_checksum="0" * 64))[0] == 409
    assert study.get_path("sub-01").read_bytes() == original
    assert not (study.out / "summary_marks.tsv").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_server_updates_the_tables(study, start_server, signal_number):
    server = start_server(study)
    assert (
        send_request(server, "api/scans/sub-01/ratings", "POST", build_rating(study, mark="rejected"))[0]
        == 200
    )
    assert server.stop(signal_number) == 0
    assert list(study.read_table("summary_final")) == ["sub-02", "sub-03"]


def test_occupied_port_is_an_option_error(study, start_server):
    port = start_server(study).port
    assert f"cannot listen on port {port}" in study.run("review", "--no-browser", "--port", port, status=2)


def test_directory_without_results_is_refused(stub_study):
    run = stub_study.run_command(stub_study.bids, stub_study.out, "review", "--no-browser", "--port", 0)
    assert run.status != 0 and "participant" in run.output
