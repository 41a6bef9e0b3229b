import subprocess
import sys
from dataclasses import replace

import nibabel as nb
import numpy as np
import pandas as pd
import pytest

import nsaad_bids
from nsaad_bids.demo.heads import Lesion, generate_synthetic_head
from nsaad_bids.errors import OptionError, OutputError
from nsaad_bids.imaging.nifti import read_image, to_nifti

CENTRE_MM = (-34, -12, 22)


@pytest.fixture(scope="module")
def result():
    """A manual mask makes the tests independent of the detector. The voxel order is not RAS."""
    images = generate_synthetic_head(40, lesion=Lesion(CENTRE_MM, 14))
    scan, mask = (to_nifti(volume).as_reoriented([[1, -1], [2, 1], [0, -1]]) for volume in images)
    return nsaad_bids.detect(scan, edited=mask)


def test_display_has_figure_table_and_escaped_warnings(result):
    preprocessed = result.detection.preprocessed
    preprocessed = replace(preprocessed, quality=replace(result.quality, warnings=("match <0.7",)))
    page = replace(result, detection=replace(result.detection, preprocessed=preprocessed))._repr_html_()
    assert "data:image/png" in page and "<td>left</td>" in page and "match &lt;0.7" in page


def test_plot_outlines_lesion_on_left(result):
    pixels = np.asarray(result.plot()).astype(int)
    tile_width = pixels.shape[1] // 4
    columns = np.nonzero(pixels[..., 0] > pixels[..., 2] + 100)[1] % tile_width
    assert len(columns) > 100 and columns.max() < tile_width / 2


def test_save_round_trips_and_protects_existing_files(result, tmp_path):
    paths = result.save(tmp_path / "result")
    assert sorted(paths) == sorted((tmp_path / "result").iterdir())
    assert np.array_equal(nb.load(paths[0]).dataobj, result.mask.dataobj)
    table = pd.read_csv(tmp_path / "result/desc-anomaly_dseg.tsv", sep="\t", index_col="index")
    assert table.columns.tolist() == result.to_dataframe().columns.tolist()
    assert table.volume_ml[1] == pytest.approx(result.to_dataframe().volume_ml[1], rel=1e-5)
    paths[0].write_text("edited")
    with pytest.raises(OutputError, match="overwrite=True"):
        result.save(tmp_path / "result")
    assert paths[0].read_text() == "edited"
    result.save(tmp_path / "result", overwrite=True)
    assert nb.load(paths[0]).shape == result.mask.shape


def test_mask_and_loads_in_named_space(result, tmp_path):
    image = result.get_mask("MNI152NLin6Asym")
    assert image.shape == (182, 218, 182) and nb.aff2axcodes(image.affine) == ("L", "A", "S")
    mask = np.asarray(image.dataobj) > 0
    centre_mm = nb.affines.apply_affine(image.affine, np.argwhere(mask).mean(axis=0))
    assert np.linalg.norm(centre_mm - CENTRE_MM) < 4
    labels = np.ones(image.shape, np.uint8)
    labels[:, 114:] = 2
    nb.Nifti1Image(labels, image.affine).to_filename(tmp_path / "halves.nii")
    loads = result.compute_loads(tmp_path / "halves.nii", space="MNI152NLin6Asym")
    assert loads.volume_ml.tolist() == pytest.approx([mask[labels == label].sum() / 1000 for label in (1, 2)])
    with pytest.raises(OptionError, match="MNI152NLin2009cAsym, not 'MNI'"):
        result.get_mask("MNI")


def test_builtin_loads_are_on_lesioned_side(result):
    loads = result.compute_loads()
    assert loads.fraction.idxmax().startswith("left") and loads.fraction["right putamen"] == 0
    assert loads.volume_ml.sum() == pytest.approx(
        np.count_nonzero(result.template_mask.dataobj) / 1000, rel=0.01
    )


def test_fill_restores_healthy_head(result):
    filled = result.fill_lesion()
    assert filled.shape == result.mask.shape and np.array_equal(filled.affine, result.mask.affine)
    mask, healthy = result.manual_mask.data, generate_synthetic_head(40)[0].data
    assert np.abs(read_image(filled).volume.data - healthy)[mask].mean() < 0.1 * healthy[mask].mean()


def test_importing_api_loads_no_plotting_or_table_library():
    code = "import sys; from nsaad_bids import detect; print({'pandas', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
