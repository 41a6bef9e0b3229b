"""The cohort's lesion overlap maps, in which a subject counts only where their brain was examined."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from nsaad_bids.analysis.output_spaces import OutputSpace
from nsaad_bids.imaging.volume import Volume

OVERLAP_DESCRIPTIONS = {
    "desc-overlap_probseg": "The fraction of subjects with a lesion at each voxel, of those examined there",
    "desc-lesioned_counts": "The number of subjects with a lesion at each voxel, in any included scan",
    "desc-examined_counts": "The number of subjects who count at each voxel: all but those in whom it is "
    "brain outside the coverage mask of every included scan. Subjects with no finding count",
}


class OverlapMap:
    """Counts each subject once. All scans of a subject must be added consecutively."""

    def __init__(self, space: OutputSpace) -> None:
        self.space = space
        self.subject_count = 0
        self._subject: str | None = None
        self._lesion_counts, self._last_subject_numbers = np.zeros((2, np.prod(space.grid.shape)), np.int32)
        # Coverage is counted on each template's own grid, and resampled once at the end.
        self._unexamined_counts: dict[OutputSpace, np.ndarray] = {}
        self._subject_unexamined: tuple[OutputSpace, np.ndarray] | None = None

    def add_scan(
        self, subject: str, voxels: np.ndarray, template: OutputSpace, unexamined_voxels: np.ndarray
    ) -> None:
        """``voxels`` are flat indices into ``space``, and ``unexamined_voxels`` into ``template``."""
        if subject != self._subject:
            self._subject, self._subject_unexamined = subject, None
            self.subject_count += 1
        new_voxels = voxels[self._last_subject_numbers[voxels] != self.subject_count]
        self._lesion_counts[new_voxels] += 1
        self._last_subject_numbers[new_voxels] = self.subject_count

        if self._subject_unexamined is not None:
            previous_template, previous_voxels = self._subject_unexamined
            if previous_template is not template:
                return
            self._unexamined_counts[template][previous_voxels] -= 1
            unexamined_voxels = np.intersect1d(previous_voxels, unexamined_voxels, assume_unique=True)
        if template not in self._unexamined_counts:
            self._unexamined_counts[template] = np.zeros(np.prod(template.grid.shape), np.int32)
        self._unexamined_counts[template][unexamined_voxels] += 1
        self._subject_unexamined = template, unexamined_voxels

    @property
    def max_count(self) -> int:
        return int(self._lesion_counts.max())

    @property
    def lesion_counts(self) -> Volume:
        return self._to_volume(self._lesion_counts)

    @cached_property
    def examined_counts(self) -> Volume:
        """Available once all scans have been added."""
        counts = np.full_like(self._lesion_counts, self.subject_count)
        for template, unexamined_counts in self._unexamined_counts.items():
            if template is self.space:
                counts -= unexamined_counts
            elif unexamined_counts.any():
                counts -= unexamined_counts[self.space.map_to_template(template.grid)]
        # A manual mask may extend beyond the coverage mask.
        return self._to_volume(np.maximum(counts, self._lesion_counts))

    @cached_property
    def fractions(self) -> Volume:
        """0 where no subject was examined."""
        denominators = np.maximum(self.examined_counts.data, 1)
        return self._to_volume(np.divide(self.lesion_counts.data, denominators, dtype=np.float32))

    def get_maps(self, *, has_counts: bool) -> Mapping[str, Volume]:
        """Return the first or all of the maps of ``OVERLAP_DESCRIPTIONS``."""
        maps, dtype = [self.fractions], np.min_scalar_type(self.subject_count)
        if has_counts:
            maps += [
                each.with_data(each.data.astype(dtype)) for each in (self.lesion_counts, self.examined_counts)
            ]
        return dict(zip(OVERLAP_DESCRIPTIONS, maps, strict=False))

    def _to_volume(self, values: np.ndarray) -> Volume:
        return Volume(values.reshape(self.space.grid.shape), self.space.grid.affine)
