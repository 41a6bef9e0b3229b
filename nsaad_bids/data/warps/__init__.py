"""The warps between template spaces, which scripts/build_warps.py computes."""

STANDARD_SPACES = ("MNI152NLin6Asym", "MNI152NLin2009cAsym")
