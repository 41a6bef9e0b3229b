"""The cohort's tables of regional lesion loads."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from nsaad_bids.analysis.lesion_load import Loads, RegionAtlas
from nsaad_bids.cohort.columns import WARNING_COLUMNS, build_region_column_names
from nsaad_bids.derivatives.schema import Columns

Row = dict[str, Any]
# By attribute of `Loads`: the entity in the table's name, and the description of its columns.
MEASURES = {
    "fraction": ("", {"Description": "The fraction of this region that the mask covers, from 0 to 1"}),
    "volume_ml": (
        "_desc-ml",
        {"Description": "The volume of this region that the mask covers", "Units": "mL"},
    ),
    "max_section_fraction": (
        "_desc-section",
        {"Description": "The largest fraction that the mask covers of any cross-section of this region"},
    ),
}
SECTION_PLANES = ("sagittal", "coronal", "axial")


class LoadTables:
    """One table for each measure of one atlas, with a row for each scan and a column for each region.

    ``label`` is None for the built-in atlas.
    """

    def __init__(self, label: str | None, regions: RegionAtlas) -> None:
        self.label, self.regions = label, regions
        self._scans: list[tuple[Row, Loads]] = []

    def add_scan(self, summary_row: Row, loads: Loads) -> None:
        self._scans.append((summary_row, loads))

    def build_tables(self, identity_columns: Collection[str]) -> Iterator[tuple[str, Columns, list[Row]]]:
        """Yield the name, the columns after the identity columns, and the rows of each table."""
        regions, prefix = self.regions, "summary" if self.label is None else f"summary_atlas-{self.label}"
        names = build_region_column_names(regions.names, [*identity_columns, *WARNING_COLUMNS])
        for measure, (entity, description) in MEASURES.items():
            columns: Columns = {
                name: {"LongName": long_name, **description, "RegionVolumeMl": round(volume_ml, 3)}
                for name, long_name, volume_ml in zip(
                    names, regions.names, regions.volumes_ml.tolist(), strict=True
                )
            }
            if measure == "max_section_fraction":
                if not regions.has_sections:
                    continue
                for column, axis in zip(columns.values(), regions.section_axes, strict=True):
                    column["SectionPlane"] = SECTION_PLANES[axis]
            rows = [
                summary_row
                | {
                    name: None if math.isnan(value) else value
                    for name, value in zip(names, getattr(loads, measure).tolist(), strict=True)
                }
                for summary_row, loads in self._scans
            ]
            yield f"{prefix}{entity}_loads", columns | WARNING_COLUMNS, rows
