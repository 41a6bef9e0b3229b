"""Raster figures of template-space maps: rows of axial slices, with the subject's left on the left."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from nsaad_bids.imaging.transforms import resample
from nsaad_bids.imaging.volume import Grid, Volume, build_translation

FIELD_OF_VIEW_MM = ((-78.0, 78.0), (-114.0, 82.0))
DEFAULT_HEIGHTS_MM = (-32, -16, -4, 8, 20, 32, 44, 56)
COLUMN_COUNT = 4
FONT_SIZE_MM = 8
OUTLINE_COLOUR = (255, 70, 50)
OVERLAY_OPACITY = 0.85
# Luminance rises along the scale, so that it survives greyscale printing and colour blindness.
SCALE_COLOURS = ("#46207a", "#b5367a", "#fb8761", "#fcfdbf")
COLOUR_BAR_HEIGHT_MM = 30
PRINT_DPI = 300


def draw_mask_figure(brain: Volume, mask: Volume, pixel_mm: float = 0.7) -> Image.Image:
    """Outline ``mask`` on slices of ``brain`` (values from 0 to 255) that are spread over its extent."""
    heights_mm: Sequence[float] = DEFAULT_HEIGHTS_MM
    if mask.data.any():
        # The square root gives small findings a slice beside a large one.
        cumulative = np.cumsum(np.sqrt(np.count_nonzero(mask.data, axis=(0, 1))))
        quantiles = (np.arange(len(heights_mm)) + 0.5) / len(heights_mm)
        slices = np.unique(np.searchsorted(cumulative, quantiles * cumulative[-1]))
        heights_mm = mask.grid.to_world(np.outer(slices, (0, 0, 1)))[:, 2].tolist()
    tiles = []
    for height_mm in heights_mm:
        tile = np.repeat(_sample_slice(brain, height_mm, pixel_mm)[..., None], 3, axis=-1)
        inside = _sample_slice(mask, height_mm, pixel_mm) >= 0.5
        neighbours = [np.roll(inside, step, axis) for axis in (0, 1) for step in (-1, 1)]
        tile[np.any(neighbours, axis=0) & ~inside] = OUTLINE_COLOUR
        tiles.append(tile)
    return _arrange_tiles(tiles, heights_mm, pixel_mm)


def draw_overlap_figure(
    brain: Volume, counts: Volume, subject_count: int, pixel_mm: float = 0.3
) -> Image.Image:
    """Draw lesion counts over ``brain`` (values from 0 to 255), with a colour bar."""
    max_count = max(int(counts.data.max()), 1)
    tiles = []
    for height_mm in DEFAULT_HEIGHTS_MM:
        tile_counts = _sample_slice(counts, height_mm, pixel_mm, nearest=True)
        opacity = OVERLAY_OPACITY * (tile_counts > 0)[..., None]
        grey = _sample_slice(brain, height_mm, pixel_mm)[..., None]
        tiles.append((1 - opacity) * grey + opacity * _map_colours(tile_counts, max_count))
    figure = _arrange_tiles(tiles, DEFAULT_HEIGHTS_MM, pixel_mm, COLOUR_BAR_HEIGHT_MM)
    font_size = round(FONT_SIZE_MM / pixel_mm)
    left, width = figure.width // 3, figure.width // 3
    top = figure.height - round(COLOUR_BAR_HEIGHT_MM / pixel_mm) + font_size // 2
    bar = _map_colours(np.ceil((np.arange(width) + 0.5) / width * max_count), max_count)
    figure.paste(Image.fromarray(np.tile(bar.astype(np.uint8), (font_size, 1, 1))), (left, top))
    draw, font = ImageDraw.Draw(figure), ImageFont.load_default(font_size)
    draw.text((left - font_size // 2, top), "1", font=font, anchor="ra")
    draw.text((left + width + font_size // 2, top), str(max_count), font=font, anchor="la")
    caption = f"Participants with a lesion, of {subject_count}"
    draw.text((figure.width // 2, top + 1.4 * font_size), caption, font=font, anchor="ma")
    return figure


def serialize_png(figure: Image.Image) -> bytes:
    file = io.BytesIO()
    figure.save(file, "png", dpi=(PRINT_DPI, PRINT_DPI), compress_level=3)
    return file.getvalue()


def _map_colours(counts: np.ndarray, max_count: int) -> np.ndarray:
    channels = np.transpose([ImageColor.getrgb(colour) for colour in SCALE_COLOURS])
    knots = np.linspace(1, max(max_count, 2), len(SCALE_COLOURS))
    return np.stack([np.interp(counts, knots, channel) for channel in channels], axis=-1)


def _sample_slice(volume: Volume, height_mm: float, pixel_mm: float, *, nearest: bool = False) -> np.ndarray:
    """Return an axial slice as image rows, anterior first."""
    (left, right), (posterior, anterior) = FIELD_OF_VIEW_MM
    shape = (round((right - left) / pixel_mm), round((anterior - posterior) / pixel_mm), 1)
    grid = Grid(shape, build_translation((left, anterior, height_mm)) @ np.diag([pixel_mm, -pixel_mm, 1, 1]))
    slab = volume.crop(volume.grid.get_enclosing_box(grid.get_corners_mm(), 1))
    if not slab.data.size:
        return np.zeros(shape[1::-1])
    return resample(slab, grid, nearest=nearest).data[..., 0].T


def _arrange_tiles(
    tiles: Sequence[np.ndarray], heights_mm: Sequence[float], pixel_mm: float, footer_mm: float = 0
) -> Image.Image:
    height, width = tiles[0].shape[:2]
    row_count, column_count = -(-len(tiles) // COLUMN_COUNT), min(len(tiles), COLUMN_COUNT)
    figure = Image.new("RGB", (column_count * width, row_count * height + round(footer_mm / pixel_mm)))
    font_size = round(FONT_SIZE_MM / pixel_mm)
    draw, font, margin = ImageDraw.Draw(figure), ImageFont.load_default(font_size), font_size // 2
    for index, (tile, height_mm) in enumerate(zip(tiles, heights_mm, strict=True)):
        left, top = index % COLUMN_COUNT * width, index // COLUMN_COUNT * height
        figure.paste(Image.fromarray(tile.clip(0, 255).astype(np.uint8)), (left, top))
        draw.text((left + margin, top + height - margin), f"z = {round(height_mm)}", font=font, anchor="ls")
    draw.text((margin, margin), "L", font=font, anchor="la")
    draw.text((width - margin, margin), "R", font=font, anchor="ra")
    return figure
