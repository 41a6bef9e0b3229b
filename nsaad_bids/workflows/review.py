"""The review level: serve the review page, and save each rating and edit into the output directory."""

import logging
import secrets
import signal
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Lock, Thread, current_thread
from typing import Any

lazy from waitress.server import create_server

from nsaad_bids.bids.discovery import list_scans
from nsaad_bids.cohort.entries import CohortEntry
from nsaad_bids.derivatives.paths import get_sidecar_path
from nsaad_bids.derivatives.ratings import Rating
from nsaad_bids.derivatives.schema import CONTROL
from nsaad_bids.errors import DatasetError, NoScansError, NsaadError, OptionError
from nsaad_bids.files import hash_json
from nsaad_bids.reports.formatting import format_count, format_percent
from nsaad_bids.tabular import MAX_TABLE_BYTES, MISSING, read_json, read_table
from nsaad_bids.workflows import summary
from nsaad_bids.workflows.edits import EditConflict, load_entry, record_rating, save_edited_mask
from nsaad_bids.workflows.pages import build_scan_details
from nsaad_bids.workflows.settings import Settings
lazy from nsaad_bids.imaging.nifti import read_image
lazy from nsaad_bids.reports import editor_data, server
lazy from nsaad_bids.reports.cohort import OverlapFigure, build_scan_data, render_cohort_page
lazy from nsaad_bids.reports.scan_images import StoredImages

logger = logging.getLogger(__name__)

JsonObject = dict[str, Any]
# The tables are updated once nothing has been saved for this long, and not after each brush stroke.
UPDATE_DELAY_SECONDS = 2.0
# A browser sends up to six requests at once.
SERVER_THREAD_COUNT = 8


def run_review(settings: Settings) -> None:
    """Serve the review page until the process is interrupted or terminated."""
    with open_review_server(settings) as (http_server, url):
        logger.info("Review at %s", url)
        logger.info("Anyone on this machine who has that address can edit the masks. Stop with Ctrl+C.")
        if not settings.no_browser:
            # A text browser would block the call.
            Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            # It returns on KeyboardInterrupt.
            http_server.run()
        finally:
            signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def open_review_server(settings: Settings) -> Iterator[tuple[Any, str]]:
    """Yield a listening waitress server and the page's URL. On exit, the tables are brought up to date."""
    session, token = ReviewSession(settings), secrets.token_urlsafe(24)
    # waitress warns whenever a request waits for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    try:
        http_server: Any = create_server(
            server.create_app(session, token),
            host=server.HOST,
            port=settings.port,
            threads=SERVER_THREAD_COUNT,
            max_request_body_size=server.MAX_BODY_BYTES,
        )
    except OSError as error:
        raise OptionError(
            f"cannot listen on port {settings.port}: {error.strerror}. Choose another with --port"
        ) from error
    with session.update_in_background():
        try:
            yield http_server, f"http://{server.HOST}:{http_server.effective_port}/{token}/{server.PAGE_NAME}"
        finally:
            http_server.close()


class ReviewSession:
    """The `ReviewBackend` of one output directory. Pages poll for the scans whose version has risen."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._input_scans = list_scans(settings.dataset, filters=settings.filters)
        self._lock, self._has_changes, self._is_stopping = Lock(), Event(), Event()
        self._version = 0
        self._entries: dict[str, CohortEntry] = {}
        self._scans: dict[str, JsonObject] = {}
        self._summary_error: str | None = None
        self._update_summary()
        if not any(entry.record.sources for entry in self._entries.values()):
            raise NoScansError(f"{settings.output_directory} holds no results. Run participant first")

    def has_scan(self, name: str) -> bool:
        return name in self._entries and bool(self._entries[name].record.sources)

    def find_file(self, file_name: str) -> Path | None:
        page_names = [scan["page"] for scan in list(self._scans.values())]
        path = self.settings.output_directory / file_name
        return path if file_name in (*self._file_names, *page_names) and path.is_file() else None

    def render_page(self) -> str:
        changes = self.get_changes(0)
        directory_id = hash_json(str(self.settings.output_directory.resolve()))
        return render_cohort_page(
            changes["scans"],
            self._read_overlaps(),
            self._cohort.notices,
            self._file_names,
            server={"directory_id": directory_id, "version": changes["version"]},
        )

    def get_changes(self, since_version: int) -> JsonObject:
        with self._lock:
            scans = [scan for scan in self._scans.values() if scan["version"] > since_version]
            return {"version": self._version, "scans": scans, "summary_error": self._summary_error}

    def build_details(self, name: str) -> JsonObject:
        return build_scan_details(self._entries[name])

    def build_scene(self, name: str) -> JsonObject:
        # The checksum is read before the mask. If the mask changes in between, the next save is a conflict.
        scan = self._reload_scan(name)
        return editor_data.build_scene(self._get_images(name)) | {"scan": scan}

    def build_overlays(self, name: str) -> JsonObject:
        entry = self._entries[name]
        images = self._get_images(name)
        return editor_data.build_overlays(
            images, [each["label"] for each in entry.digest.findings if each["candidate"]]
        )

    def encode_volume(self, name: str, volume_name: str) -> bytes | None:
        return editor_data.encode_volume(self._get_images(name), volume_name)

    def save_rating(self, name: str, rater: str, fields: JsonObject) -> JsonObject:
        with self._track_change(name):
            record_rating(self.settings, Rating(scan=name, rater=rater, **fields), update_tables=False)
        logger.info("%s: rated %s by %s.", name, fields["mark"], rater)
        return self._reload_scan(name)

    def save_mask(self, name: str, rater: str, runs: list[int], expected_checksum: str) -> JsonObject:
        mask = editor_data.build_mask_image(self._get_images(name), runs)
        with self._track_change(name):
            save_edited_mask(
                self.settings,
                name,
                mask,
                expected_checksum=expected_checksum,
                rater=rater,
                update_tables=False,
            )
        logger.debug("%s: edited by %s.", name, rater)
        scan = self._reload_scan(name)
        # The page bases its next edit on the returned checksum, so that must be of the mask that it sent.
        if not editor_data.has_mask(self._get_images(name), runs):
            raise server.ConflictError(f"the mask of {name} has been replaced again", scan)
        return scan

    @contextmanager
    def update_in_background(self) -> Iterator[None]:
        """Keep the cohort's files up to date in a thread, which finishes its work on exit."""
        thread = Thread(target=self._run_updates, name="summary")

        def is_from_other_thread(_: logging.LogRecord) -> bool:
            return current_thread() is not thread

        # Each update would log the cohort's notices again.
        summary.logger.addFilter(is_from_other_thread)
        thread.start()
        try:
            yield
        finally:
            self._is_stopping.set()
            thread.join()
            summary.logger.removeFilter(is_from_other_thread)

    @contextmanager
    def _track_change(self, name: str) -> Iterator[None]:
        try:
            yield
        except EditConflict as error:
            raise server.ConflictError(str(error), self._reload_scan(name)) from error
        self._has_changes.set()

    def _get_images(self, name: str) -> StoredImages:
        entry = self._entries[name]
        if not entry.record.ok:
            raise DatasetError(f"{name} has no mask: its status is {entry.record.status}")
        return StoredImages(entry.paths, entry.record)

    def _reload_scan(self, name: str) -> JsonObject:
        with self._lock:
            # The entry stays as it is if its outputs have been deleted.
            with suppress(KeyError):
                self._store_entry(load_entry(self.settings, name))
            return self._scans[name]

    def _store_entry(self, entry: CohortEntry) -> None:
        """Hold the lock."""
        if entry.name not in self._entries or entry.checksum != self._entries[entry.name].checksum:
            self._version += 1
            groups = self._cohort.participant_columns.get(entry.scan.entities["sub"], {})
            scan = build_scan_data(entry, groups, self._ground_truth.get(entry.name, {}))
            self._entries[entry.name], self._scans[entry.name] = entry, scan | {"version": self._version}

    def _run_updates(self) -> None:
        is_update_due = is_stopping = False
        while not is_stopping:
            is_stopping = self._is_stopping.wait(UPDATE_DELAY_SECONDS)
            if self._has_changes.is_set():
                self._has_changes.clear()
                is_update_due = True
                if not is_stopping:
                    continue
            # Another job, such as a second review server, may have written the summary.
            if is_update_due or self._get_summary_time() != self._summary_time:
                try:
                    self._update_summary()
                    is_update_due, self._summary_error = False, None
                except (NsaadError, OSError) as error:
                    if str(error) != self._summary_error:
                        logger.error("The tables could not be updated: %s", error)
                    is_update_due, self._summary_error = True, str(error)

    def _update_summary(self) -> None:
        output_directory, start_version = self.settings.output_directory, self._version
        self._cohort = summary.update_summary(self.settings, self._input_scans)
        self._summary_time = self._get_summary_time()
        files = read_json(output_directory / summary.STATE_FILE, MAX_TABLE_BYTES)["files"]
        self._file_names = [
            name for name in files if "/" not in name and not name.endswith((".json", ".html"))
        ]
        self._ground_truth = {
            row["scan"]: {
                "dice": None if row["dice"] == MISSING else float(row["dice"]),
                "truth_ml": float(row["truth_ml"]),
                "detected": row["detected"] == "true",
            }
            for row in read_table(output_directory / "summary.tsv", "scan")
            if row.get("truth_ml", MISSING) != MISSING
        }
        with self._lock:
            for entry in self._cohort.entries:
                # A scan that was saved during the update is newer than the cohort's entry.
                is_newer = self._scans.get(entry.name, {}).get("version", 0) > start_version
                if entry.record.status != CONTROL and not is_newer:
                    self._store_entry(entry)

    def _get_summary_time(self) -> int | None:
        with suppress(OSError):
            return (self.settings.output_directory / summary.STATE_FILE).stat().st_mtime_ns
        return None

    def _read_overlaps(self) -> list[OverlapFigure]:
        overlaps = []
        for space in sorted({entry.record.template for entry in self._cohort.entries if entry.record.ok}):
            path = self.settings.output_directory / f"space-{space}_desc-overlap_probseg.nii.gz"
            with suppress(NsaadError):
                fractions = read_image(path).volume
                subjects = format_count(read_json(get_sidecar_path(path))["People"], "subject")
                label = f"{format_percent(float(fractions.data.max()))} of {subjects}"
                overlaps.append(OverlapFigure(space, fractions, label))
        return overlaps
