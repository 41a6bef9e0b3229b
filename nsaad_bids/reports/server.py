"""The review server's HTTP interface, and its access control.

The server binds to the loopback address, which other users of the machine and any page in the rater's browser
can still reach. So every path starts with a random token, and the Host and Origin headers are checked.
"""

import hmac
import logging
from pathlib import Path
from typing import Any, Protocol

from flask import Blueprint, Flask, Response, abort, jsonify, request, send_file
from isal import igzip
from werkzeug.exceptions import HTTPException

from nsaad_bids.errors import DatasetError, NsaadError

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
# Any port is accepted, because an SSH tunnel may use another one at its local end.
TRUSTED_HOST_NAMES = [HOST, "localhost"]
# A run-length encoded lesion of 500 ml at 0.5 mm takes under 2 MB.
MAX_BODY_BYTES = 16_000_000
MAX_RATER_LENGTH = 100
PAGE_NAME = "summary.html"
RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
RATING_FIELD_TYPES = {
    "mark": str,
    "dropped": list,
    "added": list,
    "marked_at": str,
    "mask_checksum": str,
    "outlines_checksum": str,
    "input_checksum": str,
    "settles": bool,
}
JsonObject = dict[str, Any]


class ConflictError(NsaadError):
    """A rating or an edit is of a mask that has since been replaced. `scan` is the scan's current data."""

    def __init__(self, message: str, scan: JsonObject) -> None:
        super().__init__(message)
        self.scan = scan


class ReviewBackend(Protocol):
    """The operations behind the routes. Those with a `name` are called only for a scan of the cohort."""

    def has_scan(self, name: str) -> bool: ...
    def find_file(self, file_name: str) -> Path | None: ...
    def render_page(self) -> str: ...
    def get_changes(self, since_version: int) -> JsonObject: ...
    def build_details(self, name: str) -> JsonObject: ...
    def build_scene(self, name: str) -> JsonObject: ...
    def build_overlays(self, name: str) -> JsonObject: ...
    def encode_volume(self, name: str, volume_name: str) -> bytes | None: ...
    def save_rating(self, name: str, rater: str, fields: JsonObject) -> JsonObject: ...
    def save_mask(self, name: str, rater: str, runs: list[int], expected_checksum: str) -> JsonObject: ...


def create_app(backend: ReviewBackend, token: str) -> Flask:
    """Return the WSGI application, whose page is at ``/<token>/summary.html``."""
    app = Flask(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=MAX_BODY_BYTES, TRUSTED_HOSTS=TRUSTED_HOST_NAMES)
    app.register_blueprint(_create_routes(backend), url_prefix=f"/{token}")

    @app.before_request
    def check_access() -> None:
        if not hmac.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            abort(403, "the address has no valid token. Open the one that `nsaad ... review` printed")
        origin = request.headers.get("Origin")
        # Browsers send Origin with every request that writes.
        if (
            origin is not None or request.method not in ("GET", "HEAD")
        ) and origin != f"http://{request.host}":
            abort(403, f"the Origin header is {origin!r}, not 'http://{request.host}'")
        name = (request.view_args or {}).get("name")
        if name is not None and not backend.has_scan(name):
            abort(404, f"the cohort has no scan {name!r}")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(RESPONSE_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> tuple[Response, int]:
        return jsonify(error=error.description), error.code or 500

    @app.errorhandler(NsaadError)
    @app.errorhandler(OSError)
    def handle_application_error(error: Exception) -> tuple[Response, int]:
        message, name = str(error).rstrip("."), (request.view_args or {}).get("name", "")
        logger.warning("%s: %s.", name or PAGE_NAME, message)
        if isinstance(error, ConflictError):
            return jsonify(error=message, scan=error.scan), 409
        return jsonify(error=message), 400 if isinstance(error, DatasetError) else 500

    return app


def _create_routes(backend: ReviewBackend) -> Blueprint:
    routes = Blueprint("review", __name__)
    routes.get(f"/{PAGE_NAME}")(backend.render_page)
    routes.get("/api/scans/<name>/details")(backend.build_details)
    routes.get("/api/scans/<name>/scene")(backend.build_scene)
    routes.get("/api/scans/<name>/overlays")(backend.build_overlays)

    @routes.get("/<file_name>")
    def get_file(file_name: str) -> Response:
        path = backend.find_file(file_name) or abort(404, f"{file_name!r} is not one of the cohort's files")
        return send_file(path.absolute())

    @routes.get("/api/scans")
    def get_changes() -> JsonObject:
        return backend.get_changes(request.args.get("since", 0, type=int))

    @routes.get("/api/scans/<name>/volumes/<volume_name>")
    def get_volume(name: str, volume_name: str) -> Response:
        voxels = backend.encode_volume(name, volume_name) or abort(
            404, f"{name} has no {volume_name!r} volume"
        )
        # Compression more than halves what an SSH tunnel carries.
        content = igzip.compress(voxels, compresslevel=1)
        return Response(content, headers={"Content-Encoding": "gzip"}, mimetype="application/octet-stream")

    @routes.post("/api/scans/<name>/ratings")
    def post_rating(name: str) -> JsonObject:
        rater, fields = _parse_body(RATING_FIELD_TYPES)
        for key in ("dropped", "added"):
            if not all(type(label) is int for label in fields[key]):
                abort(400, f"{key} must be a list of integer labels")
            fields[key] = tuple(sorted(set(fields[key])))
        return backend.save_rating(name, rater, fields)

    @routes.put("/api/scans/<name>/mask")
    def put_mask(name: str) -> JsonObject:
        rater, fields = _parse_body({"runs": list, "expected_checksum": str})
        return backend.save_mask(name, rater, fields["runs"], fields["expected_checksum"])

    return routes


def _parse_body(field_types: dict[str, type]) -> tuple[str, JsonObject]:
    """Return the rater's name and the other fields of the JSON body, or abort with status 400."""
    body = request.get_json()
    for key, field_type in ({"rater": str} | field_types).items():
        if not (isinstance(body, dict) and isinstance(body.get(key), field_type)):
            abort(400, f"the body needs the field {key}, of type {field_type.__name__}")
    rater = " ".join(body["rater"].split())
    if not (0 < len(rater) <= MAX_RATER_LENGTH and rater.isprintable()):
        abort(400, f"the rater's name must be 1 to {MAX_RATER_LENGTH} printable characters")
    return rater, {key: body[key] for key in field_types}
