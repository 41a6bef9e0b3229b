import subprocess
import sys

import pytest

from nsaad_bids.errors import OptionError
from nsaad_bids.methods.registry import METHODS, build_model_config, load_method, resolve_false_alarm_rate


@pytest.mark.parametrize("name", METHODS)
def test_registered_method_implements_the_protocol(name):
    spec, config = METHODS[name], build_model_config(name)
    assert (config.false_alarm_rate is not None) == spec.has_p_values
    assert config.percentile in (spec.percentiles or [None])
    method = load_method(name)
    assert callable(method.fit) and callable(method.detect)
    assert method.prepare_control is load_method(spec.control_preparation).prepare_control


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "other"}, "method must be one of calibrated, nsaad"),
        ({"engine": "other"}, "engine must be one of fast, elastix, ants"),
        ({"method": "saad", "false_alarm_rate": 0.1}, "for the method calibrated, not for saad"),
        ({"false_alarm_rate": 5}, "between 0 and 1.*not 5"),
        ({"percentile": 90}, "for the method autoencoder, not for calibrated"),
    ],
)
def test_unsupported_option_is_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        build_model_config(**options)


def test_requested_rate_must_be_attainable():
    config = build_model_config()
    assert resolve_false_alarm_rate(config, 19, None) == 0.05
    assert resolve_false_alarm_rate(config, 99, 0.01) == 0.01
    with pytest.raises(OptionError, match="at least 99 control subjects, and there are 98"):
        resolve_false_alarm_rate(config, 98, 0.01)


def test_registries_and_manifest_do_not_import_numpy():
    program = (
        "import sys, nsaad_bids.methods.registry, nsaad_bids.model.manifest; print('numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
