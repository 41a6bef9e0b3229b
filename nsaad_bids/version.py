"""The versions of the package and of its numerical pipeline."""

__version__ = "0.1.0"

# Part of every scan's fingerprint. The golden-output test requires an increment whenever results change.
PIPELINE_VERSION = 2
