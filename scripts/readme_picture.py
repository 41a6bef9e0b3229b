"""Render docs/images/result.png: the built-in model's result on a synthetic head."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import nsaad_bids
from nsaad_bids.demo.dataset import PATIENTS
from nsaad_bids.demo.heads import generate_synthetic_head
from nsaad_bids.imaging.nifti import to_nifti

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "docs" / "images" / "result.png"
PIXELS_PER_MM = 2
CONTOUR_COLOR = (255, 176, 0)
CAPTION_PIXELS = 36


def render_slice(scan: np.ndarray, mask: np.ndarray, axis: int) -> np.ndarray:
    """Render the slice along `axis` with the largest mask area. The arrays are 1 mm and RAS."""
    index = np.moveaxis(mask, axis, 0).sum(axis=(1, 2)).argmax()
    intensities, mask_slice = (
        ndimage.zoom(np.rot90(volume.take(index, axis)).astype(float), PIXELS_PER_MM, order=1)
        for volume in (scan, mask)
    )
    pixels = np.dstack([(255 * intensities / np.percentile(scan, 99.9)).clip(0, 255).astype(np.uint8)] * 3)
    pixels[ndimage.binary_dilation(mask_slice > 0.5, iterations=2) & (mask_slice <= 0.5)] = CONTOUR_COLOR
    return pixels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-dir", help="another model than the built-in one")
    head = generate_synthetic_head(100, spacing_mm=1.0, lesion=PATIENTS["sub-left"])[0]
    result = nsaad_bids.detect(to_nifti(head), parser.parse_args().model_dir)
    panels = [render_slice(head.data, np.asarray(result.mask.dataobj), axis) for axis in (2, 1, 0)]
    height = max(len(pixels) for pixels in panels)
    image = Image.new("RGB", (sum(pixels.shape[1] for pixels in panels), height + CAPTION_PIXELS))
    draw, font, left = ImageDraw.Draw(image), ImageFont.load_default(18), 0
    for pixels, orientation_labels in zip(panels, ("LR", "LR", "PA"), strict=True):
        image.paste(Image.fromarray(pixels), (left, (height - len(pixels)) // 2))
        for letter, x in zip(orientation_labels, (left + 24, left + pixels.shape[1] - 24), strict=True):
            draw.text((x, 20), letter, "white", font, anchor="mm")
        left += pixels.shape[1]
    findings_text = "; ".join(f"{finding.side}, {finding.volume_ml:.0f} ml" for finding in result.findings)
    caption = f"A synthetic head. Found: {findings_text} (p = {result.p_value:.3f})"
    draw.text((left / 2, height + CAPTION_PIXELS / 2), caption, "white", font, anchor="mm")
    image.save(OUTPUT_PATH, optimize=True)
