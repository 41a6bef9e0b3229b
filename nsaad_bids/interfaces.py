"""nipype interfaces with file inputs and outputs, for embedding in other workflows."""

from pathlib import Path
from typing import Any

from nipype.interfaces.base import (
    BaseInterfaceInputSpec,
    Directory,
    File,
    InputMultiObject,
    SimpleInterface,
    TraitedSpec,
    isdefined,
    traits,
)

from nsaad_bids.bids.entities import remove_nifti_extension
from nsaad_bids.derivatives.schema import FINDING_COLUMNS, LABEL_COLUMNS
from nsaad_bids.execution.numba_cache import configure_numba_cache
from nsaad_bids.methods.registry import METHODS
from nsaad_bids.model.config import REGISTRATIONS
from nsaad_bids.registration.engines import ENGINES
from nsaad_bids.tabular import serialize_table
lazy from nsaad_bids import api
lazy from nsaad_bids.methods.finding_table import build_finding_row


def _get_defined(value: Any) -> Any:
    return value if isdefined(value) else None


class _DetectLesionsInputSpec(BaseInterfaceInputSpec):
    in_file = File(exists=True, mandatory=True, desc="a T1-weighted NIfTI image")
    model_dir = Directory(exists=True, desc="a trained model; the default is the built-in one")
    false_alarm_rate = traits.Float(desc="the family-wise error rate; the default is the model's")


class _DetectLesionsOutputSpec(TraitedSpec):
    out_mask = File(exists=True, desc="the binary lesion mask (uint8) on the grid of in_file")
    out_template_mask = File(exists=True, desc="that mask on the grid of the model's template")
    out_findings = File(exists=True, desc="a TSV table with one row for each finding")


class DetectLesions(SimpleInterface):
    """Detect the lesions in one T1-weighted scan. A scan that cannot be judged raises `ScanRefused`.

    Examples
    --------
    >>> node = Node(DetectLesions(in_file="sub-01_T1w.nii.gz"), name="detect")  # doctest: +SKIP
    """

    input_spec = _DetectLesionsInputSpec
    output_spec = _DetectLesionsOutputSpec

    def _run_interface(self, runtime: Any) -> Any:
        configure_numba_cache()
        inputs = self.inputs
        result = api.detect(
            inputs.in_file,
            _get_defined(inputs.model_dir),
            false_alarm_rate=_get_defined(inputs.false_alarm_rate),
        )
        prefix = Path(runtime.cwd, remove_nifti_extension(Path(inputs.in_file).name).removesuffix("_T1w"))
        self._results = {
            "out_mask": f"{prefix}_desc-anomaly_mask.nii.gz",
            "out_template_mask": f"{prefix}_space-{result.model.atlas.space}_desc-anomaly_mask.nii.gz",
            "out_findings": f"{prefix}_desc-anomaly_dseg.tsv",
        }
        result.mask.to_filename(self._results["out_mask"])
        result.template_mask.to_filename(self._results["out_template_mask"])
        table = serialize_table([*LABEL_COLUMNS, *FINDING_COLUMNS], map(build_finding_row, result.findings))
        Path(self._results["out_findings"]).write_text(table, "utf-8")
        return runtime


class _TrainModelInputSpec(BaseInterfaceInputSpec):
    in_files = InputMultiObject(
        File(exists=True), mandatory=True, desc="T1-weighted scans of healthy controls"
    )
    subject_ids = traits.List(traits.Str, desc="each scan's subject, if some subjects have several scans")
    method = traits.Enum(*METHODS, desc="the detection method")
    registration = traits.Enum(*REGISTRATIONS, desc="the type of registration")
    engine = traits.Enum(*ENGINES, desc="the registration backend")
    false_alarm_rate = traits.Float(desc="the family-wise error rate, which needs 1 / rate - 1 subjects")


class _TrainModelOutputSpec(TraitedSpec):
    model_dir = Directory(exists=True, desc="the model, for the model_dir input of DetectLesions")


class TrainModel(SimpleInterface):
    """Train a model on healthy controls. Unusable scans are excluded, and listed in its model.json."""

    input_spec = _TrainModelInputSpec
    output_spec = _TrainModelOutputSpec

    def _run_interface(self, runtime: Any) -> Any:
        configure_numba_cache()
        names = ("method", "registration", "engine", "false_alarm_rate")
        options = {name: _get_defined(getattr(self.inputs, name)) for name in names}
        model = api.train(self.inputs.in_files, people=_get_defined(self.inputs.subject_ids), **options)
        self._results["model_dir"] = str(Path(runtime.cwd, "model"))
        api.save_model(model, self._results["model_dir"])
        return runtime
