"""Render the Jinja templates. All text is escaped, and a page embeds its styles and scripts."""

import base64
import re
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from nsaad_bids.reports import formatting
from nsaad_bids.version import __version__

# The heat map's colour scale, from low to high.
HEAT_COLOR_STOPS = ((110, 20, 110), (205, 55, 70), (250, 140, 20), (252, 245, 170))
MODULE_IMPORT = re.compile(r'^import .* from "#(\w+)";$', re.MULTILINE)


def render_template(template_name: str, **context: Any) -> str:
    return _get_environment().get_template(template_name).render(context)


@cache
def build_heat_colors() -> list[list[int]]:
    """Return the 256 RGB colours of the heat map, interpolated linearly between `HEAT_COLOR_STOPS`."""
    colors = []
    for level in range(256):
        index, fraction = divmod(level / 256 * (len(HEAT_COLOR_STOPS) - 1), 1)
        low, high = HEAT_COLOR_STOPS[int(index) : int(index) + 2]
        colors.append([round(start + fraction * (end - start)) for start, end in zip(low, high, strict=True)])
    return colors


@cache
def _read_static_file(name: str) -> str:
    return (files("nsaad_bids.reports") / "static" / name).read_text("utf-8")


@cache
def _build_import_map(module_name: str) -> dict[str, str]:
    """Map the JavaScript module and all that it imports to data URLs, so that no bundler is needed."""
    source = _read_static_file(f"{module_name}.js")
    encoded = base64.b64encode(f"{source}//# sourceURL={module_name}.js".encode()).decode()
    imports = {f"#{module_name}": f"data:text/javascript;base64,{encoded}"}
    for dependency in MODULE_IMPORT.findall(source):
        imports |= _build_import_map(dependency)
    return imports


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("nsaad_bids.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "version": __version__,
        "build_heat_colors": build_heat_colors,
        "build_import_map": _build_import_map,
        "read_stylesheet": lambda name: Markup(_read_static_file(name)),
    }
    environment.filters |= {
        "format_count": formatting.format_count,
        "format_number": formatting.format_number,
        "format_p_value": formatting.format_p_value,
        "format_percent": formatting.format_percent,
        "format_volume": formatting.format_volume,
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
