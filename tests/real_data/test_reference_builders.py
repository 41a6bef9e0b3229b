"""The atlas builder is rarely run, so a test keeps it working."""

import numpy as np
import pytest

from benchmarks.datasets import list_scans
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from scripts.build_atlas import build_atlas


@pytest.fixture
def controls(real_data):
    return list_scans(real_data / "ixi-train")[:3]


def test_atlas_from_three_controls_resembles_builtin_atlas(controls):
    built, shipped = build_atlas(controls), load_builtin_atlas()
    assert built.region_names == shipped.region_names
    assert np.corrcoef(built.head[shipped.brain], shipped.head[shipped.brain])[0, 1] > 0.85
    assert (built.brain & shipped.brain).sum() / (built.brain | shipped.brain).sum() > 0.9
