"""--bids-filter-file, in fMRIPrep's format: ``{"t1w": {"acquisition": "mprage", "run": null}}``."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy from bids.layout.models import Config

from nsaad_bids.bids.entities import normalize_entity
from nsaad_bids.errors import DatasetError
from nsaad_bids.tabular import read_json

QUERY_NAMES = ("t1w", "flair", "t2w")
PYBIDS_CONFIGS = ["bids", "derivatives"]
WILDCARD = "*"
# pybids counts these as entities, although a file name has no key for them.
KEYLESS_ENTITIES = ("datatype", "suffix", "extension")

EntityFilter = dict[str, list[str | None]]
"""The accepted values of each entity, under the key that file names use. None accepts its absence."""


def read_filters(path: Path) -> dict[str, EntityFilter]:
    """Return the filter of each image type that the file has a query for. Other queries are ignored."""
    filters: dict[str, EntityFilter] = {}
    for spelling, query in read_json(path).items():
        if (name := spelling.strip().casefold()) not in QUERY_NAMES:
            continue
        if name in filters or not isinstance(query, dict):
            raise DatasetError(f'{path} must have one "{name}" object, such as {{"acquisition": "mprage"}}')
        filters[name] = _parse_query(query, path)
    return filters


def _parse_query(query: Mapping[str, Any], path: Path) -> EntityFilter:
    keys = {name: name for name in KEYLESS_ENTITIES}
    for config in PYBIDS_CONFIGS:
        for name, entity in Config.load(config).entities.items():
            if key := re.search(r"([a-z]+)-\(", entity.pattern):
                keys |= {name: key[1], key[1]: key[1]}
    entity_filter = {}
    for name, values in query.items():
        if name not in keys:
            raise DatasetError(f'{path}: "{name}" is not a BIDS entity, such as session, acquisition or run')
        values = [
            int(value) if isinstance(value, float) and value.is_integer() else value
            for value in (values if isinstance(values, list) else [values])
        ]
        if not all(value is None or type(value) in (str, int) for value in values):
            raise DatasetError(f'{path}: "{name}" must be a label, an integer, null, or a list of these')
        entity_filter[keys[name]] = [_normalize_value(keys[name], value) for value in values]
    return entity_filter


def matches_filter(entities: Mapping[str, str], entity_filter: EntityFilter) -> bool:
    return all(
        _normalize_value(key, entities.get(key)) in values or (WILDCARD in values and key in entities)
        for key, values in entity_filter.items()
    )


def _normalize_value(key: str, value: str | int | None) -> str | None:
    if value is None:
        return None
    return normalize_entity(key, str(value).strip().removeprefix("." if key == "extension" else f"{key}-"))
