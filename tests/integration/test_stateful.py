"""Seeded random sequences of a lab's steps, checked against a reference model of its work."""

import os
import random
import signal
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures.application import OTHER_MODEL, SPACE, read_voxels, start_job, wait_for_exit_status
from tests.fixtures.stub_detector import SCAN_GRID, threshold_scan

SCANS = ("sub-01", "sub-02", "sub-03")
# Set NSAAD_SEQUENCE_COUNT for a longer search. Seeds 1 and 11 have exposed bugs.
SEEDS = range(int(os.environ.get("NSAAD_SEQUENCE_COUNT", "0"))) or (1, 3, 11)
STEP_COUNT = 25


@dataclass
class Lab:
    """Takes random steps, and tracks which person each input, edit and rating belongs to."""

    study: object
    rng: random.Random
    is_builtin_model: bool = True
    rate: float = 0.3
    edits: dict = field(default_factory=dict)
    """The latest mask drawn, by scan and person."""
    ratings: dict = field(default_factory=dict)
    """The latest mark and the mask that it was for, by scan and person."""
    accepted_masks: list = field(default_factory=list)

    def __post_init__(self):
        self.files = [self.study.get_input(scan).read_bytes() for scan in SCANS]
        self.voxels = [read_voxels(self.study.get_input(scan)) for scan in SCANS]
        self.person = dict(zip(SCANS, range(3), strict=True))
        self.availability = dict.fromkeys(SCANS, "present")
        self.unprocessed, self.clock = set(SCANS), count()
        self.study.run("participant", "--false-alarm-rate", self.rate)
        self.unprocessed.clear()

    def select_scans(self, *availabilities):
        """Return, in random order, the scans whose outputs show the person of their input."""
        scans = [
            scan
            for scan in SCANS
            if scan not in self.unprocessed and self.availability[scan] in availabilities
        ]
        return self.rng.sample(scans, len(scans))

    def write_inputs(self):
        for scan in SCANS:
            self.study.get_input(scan).unlink(missing_ok=True)
            if self.availability[scan] == "present":
                self.study.write_input(scan, self.files[self.person[scan]])
            elif self.availability[scan] == "dropped":
                self.study.get_input(scan).symlink_to("absent")

    def run_participant(self, *options):
        has_input = any(state != "deleted" for state in self.availability.values())
        self.study.run("participant", *options, status=0 if has_input else 18)
        self.unprocessed.clear()
        self.check_tables()
        for scan in self.select_scans("present"):
            expected = threshold_scan(self.voxels[self.person[scan]], self.is_builtin_model, self.rate)
            assert np.array_equal(self.study.read_mask(scan, "automatic"), expected)
            expected = self.edits.get((scan, self.person[scan]), expected)
            assert np.array_equal(self.study.read_mask(scan), expected)

    def run_summary(self, *options):
        run = self.study.run_command(self.study.bids, self.study.out, "summary", *options)
        assert run.status in ((0, 65) if self.unprocessed else (0,)), run.output
        self.check_tables()

    def change_model(self):
        self.is_builtin_model = not self.is_builtin_model
        self.run_participant("--model-dir", "built-in" if self.is_builtin_model else OTHER_MODEL)

    def change_rate(self):
        self.rate = 0.25 if self.rate == 0.3 else 0.3
        self.run_participant("--false-alarm-rate", self.rate)

    def edit_mask(self):
        for scan in self.select_scans("present", "dropped")[:1]:
            # This slab holds no lesion, so the edit differs from every automatic mask.
            drawn = np.zeros(SCAN_GRID.shape, bool)
            drawn[self.rng.randrange(14), self.rng.randrange(16), 9] = True
            self.edits[scan, self.person[scan]] = self.study.edit_mask(scan, partial(np.logical_or, drawn))

    def rate_scan(self):
        for scan in self.select_scans("present", "dropped")[:1]:
            self.run_summary()
            mark, mask = self.rng.choice(["accepted", "rejected"]), self.study.read_mask(scan)
            self.ratings[scan, self.person[scan]] = (mark, mask)
            self.accepted_masks += [(scan, mask)] * (mark == "accepted")
            time = f"2026-01-01T10:{next(self.clock):02d}:00Z"
            self.run_summary("--review", self.study.write_ratings({scan: mark}, "Ann", time))

    def swap_inputs(self):
        if len(scans := self.select_scans("present")[:2]) == 2:
            self.person |= {scans[0]: self.person[scans[1]], scans[1]: self.person[scans[0]]}
            self.unprocessed.update(scans)
            self.write_inputs()

    def remove_input(self):
        for scan in self.select_scans("present")[1:2]:
            self.availability[scan] = self.rng.choice(["dropped", "deleted"])
        self.write_inputs()

    def restore_inputs(self):
        self.availability = dict.fromkeys(SCANS, "present")
        self.write_inputs()

    def kill_run(self):
        """Kill a run that changes the rate, as it renames a random file into the directories of the scans."""
        kill_index, self.rate = self.rng.randrange(45), 0.25 if self.rate == 0.3 else 0.3

        def install_kill():
            rename, counter = Path.replace, count()
            Path.replace = lambda path, target: (
                os.killpg(0, signal.SIGKILL)
                if "anat" in target.parts and next(counter) == kill_index
                else rename(path, target)
            )

        # A pending edit is applied before the rate is recorded, so the kill could come before that.
        self.run_summary()
        options = ("participant", "--nprocs", "1", "--false-alarm-rate", self.rate)
        job = start_job(self.study.bids, self.study.out, *options, initialize=install_kill)
        assert wait_for_exit_status(job) in (0, -signal.SIGKILL)
        self.unprocessed.update(scan for scan in SCANS if self.availability[scan] == "present")

    def check_human_work(self):
        """Every edit is in its scan's mask or in superseded/, and so is every accepted mask."""
        for scan, mask in (*((scan, mask) for (scan, _), mask in self.edits.items()), *self.accepted_masks):
            kept = self.study.read_superseded_masks(scan)
            for ending in ("desc-anomaly_mask.nii.gz", "desc-final_mask.nii.gz"):
                if (path := self.study.get_path(scan, ending)).exists():
                    kept.append(read_voxels(path) > 0)
            assert any(np.array_equal(mask, each) for each in kept), scan

    def check_tables(self):
        study = self.study
        rows, final_rows = study.read_table(), study.read_table("summary_final")
        assert tuple(rows) == SCANS
        overlap = np.zeros(SCAN_GRID.pad(1).shape)
        for scan, row in rows.items():
            if scan not in self.unprocessed:
                assert row["status"] == ("orphaned" if self.availability[scan] == "deleted" else "ok")
            if row["status"] != "ok":
                assert scan not in final_rows
                continue
            mask, key = study.read_mask(scan), (scan, self.person[scan])
            if key in self.edits:
                assert np.array_equal(mask, self.edits[key])
            else:
                sidecar = study.read_sidecar(scan)
                expected = threshold_scan(
                    self.voxels[key[1]], sidecar["BuiltInModel"], sidecar["FalseAlarmRate"]
                )
                assert np.array_equal(mask, expected)
            assert (float(row["volume_ml"]), row["edited"]) == (mask.sum(), str(key in self.edits).lower())
            assert np.array_equal(study.read_mask(scan, space=SPACE), np.pad(mask, 1))
            assert np.array_equal(read_voxels(study.get_path(scan, "desc-anomaly_dseg.nii.gz")) > 0, mask)
            self.check_rating(scan, row, mask, final_rows)
            if scan in final_rows:
                assert np.array_equal(read_voxels(study.out / final_rows[scan]["native_mask"]) > 0, mask)
                overlap += read_voxels(study.out / final_rows[scan]["template_mask"]) / len(final_rows)
        if final_rows:
            np.testing.assert_allclose(study.read_overlap(), overlap, atol=1e-6)
            assert list(final_rows) == list(study.read_table("summary_loads"))

    def check_rating(self, scan, row, mask, final_rows):
        mark, rated_mask = self.ratings.get((scan, self.person[scan]), ("unreviewed", mask))
        review = row.get("review", "unreviewed")
        if np.array_equal(mask, rated_mask):
            assert review == mark
        elif mark == "rejected":
            # It is accepted only if its mask has returned to one that was accepted earlier.
            was_accepted = any(
                np.array_equal(mask, each) for name, each in self.accepted_masks if name == scan
            )
            assert review == "rejected" or (review == "accepted" and was_accepted)
        assert (scan in final_rows) == (review != "rejected")
        assert review in (self.study.out / f"{scan}.html").read_text()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_steps_lose_nothing_and_leave_nothing_stale(stub_study, seed):
    lab = Lab(stub_study, random.Random(seed))
    steps = [
        lab.run_summary,
        lab.change_model,
        lab.change_rate,
        lab.remove_input,
        lab.restore_inputs,
        lab.kill_run,
    ]
    steps += [lab.run_participant, lab.edit_mask, lab.rate_scan, lab.swap_inputs] * 2
    for step in lab.rng.choices(steps, k=STEP_COUNT):
        step()
        lab.check_human_work()
    lab.restore_inputs()
    lab.run_participant()
    assert not list(stub_study.out.glob("sub-*/**/.partial-*"))
