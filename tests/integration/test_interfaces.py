import csv
import shutil
from pathlib import Path

import nibabel as nb
from nipype import Function, Node, Workflow

from nsaad_bids import load_model
from nsaad_bids.interfaces import DetectLesions, TrainModel


def count_voxels(in_file):
    import nibabel

    return int(nibabel.load(in_file).get_fdata().sum())


def test_interfaces_run_in_a_foreign_workflow(head, finished, tmp_path):
    controls = [tmp_path / f"control{seed}.nii.gz" for seed in range(3)]
    for seed, path in enumerate(controls):
        path.write_bytes(head(seed))
    scan = shutil.copy(finished.get_input("sub-01"), tmp_path)
    train = Node(TrainModel(in_files=controls, registration="affine", false_alarm_rate=0.25), name="train")
    detect = Node(DetectLesions(in_file=scan), name="detect")
    measure = Node(Function(["in_file"], ["voxel_count"], count_voxels), name="measure")
    workflow = Workflow("lab", base_dir=tmp_path)
    workflow.config["execution"]["remove_unnecessary_outputs"] = False
    workflow.connect(
        [(train, detect, [("model_dir", "model_dir")]), (detect, measure, [("out_mask", "in_file")])]
    )
    outputs = {node.name: node.result.outputs for node in workflow.run().nodes}

    model = load_model(outputs["train"].model_dir)
    assert (len(model.controls), model.config.registration) == (3, "affine")
    with Path(outputs["detect"].out_findings).open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert (rows[0]["side"], rows[0]["p_value"]) == ("left", "0.25")
    assert outputs["measure"].voxel_count == round(sum(float(row["volume_ml"]) for row in rows) / 0.008)
    assert nb.load(outputs["detect"].out_mask).shape == nb.load(scan).shape
    assert nb.load(outputs["detect"].out_template_mask).shape == model.atlas.output_grid.shape
