"""The output directory: where each file goes, its format, and what it depends on.

A scan's files form three tiers, each derived from the ones before it.

1. Human work: edited masks and ratings. It is bound to the voxels of one input, and is never deleted. What
   no longer applies moves to ``superseded/``.
2. Results: masks, label images, transforms and the `ScanRecord` that describes them. The record is written
   last, and its fingerprint covers all that the results were computed from.
3. Caches: ``figures/``, pages, final masks and cohort tables. They can be deleted, and are rebuilt.
"""
