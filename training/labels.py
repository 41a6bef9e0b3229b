"""The encoding of prepared subjects, shared by ``prepare`` and the trainer."""

from nsaad_bids.networks.encoding import Label

__all__ = ["HINDBRAIN_OFFSET", "QUANTIZATION_STEPS", "Label"]

# Added to the label of a voxel in the cerebellum or brainstem.
HINDBRAIN_OFFSET = 8
# uint8 steps for each unit of white-matter intensity: one step is below the noise.
QUANTIZATION_STEPS = 64
