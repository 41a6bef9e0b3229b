import os
from pathlib import Path

import pytest
from hypothesis import settings

from nsaad_bids.demo.heads import generate_synthetic_head
from nsaad_bids.errors import OptionError
from nsaad_bids.imaging.nifti import to_nifti
from nsaad_bids.methods.training import TrainingSample, fit_model, prepare_control
from nsaad_bids.model.config import ModelConfig
from nsaad_bids.model.manifest import Control
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.registration.engines import load_engine

pytest_plugins = ["tests.fixtures.stroke_study", "tests.fixtures.application", "tests.fixtures.cohort"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

REAL_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("NSAAD_REQUIRE_DATA") == "1" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        skip_or_fail("needs the real scans in ../shared/data")
    return REAL_DATA


@pytest.fixture(scope="session")
def ants_python():
    try:
        return load_engine("ants").PYTHON
    except OptionError:
        skip_or_fail("needs ANTsPy: run `make ants`")


@pytest.fixture(scope="session")
def examples():
    """Twenty synthetic controls, seeds 0 to 19, prepared for the default method."""
    heads = (to_nifti(generate_synthetic_head(seed)[0]) for seed in range(20))
    return [
        TrainingSample(
            Control(f"sub-{seed:02d}", f"{seed:02d}", f"voxels of {seed}"),
            prepare_control(head, load_builtin_atlas(), ModelConfig())[1],
        )
        for seed, head in enumerate(heads)
    ]


@pytest.fixture(scope="session")
def model(examples):
    return fit_model(examples, load_builtin_atlas(), ModelConfig())
