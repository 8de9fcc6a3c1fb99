"""Choosing a back end, and holding it to parity."""

import numpy as np
import pytest

from imlvit_deploy import ParityError, Runtime
from imlvit_deploy.backends import base
from imlvit_deploy.export.writer import export
from imlvit_deploy.system.environment import cache_folder
from tests.support import assert_close, micro_checkpoint, picture

MODEL = micro_checkpoint().model
IMAGE = picture(70, 100)


def test_openvino_computes_in_fp32_unless_the_bundle_is_bf16(runtime, tmp_path):
    pytest.importorskip("openvino")
    assert (runtime.backend, runtime.device, runtime.precision) == ("openvino", "cpu", "fp32")
    export(micro_checkpoint(), tmp_path / "bf16", "bf16")
    with Runtime(tmp_path / "bf16", "openvino") as other:
        error = np.abs(other.predict(IMAGE).probability - MODEL.predict(IMAGE)).max()
        assert (error > 1e-4) == (other.precision == "bf16")


def test_a_back_end_that_misses_parity_is_not_used(micro_copy, monkeypatch, caplog):
    pytest.importorskip("openvino")
    infer = base.CpuSession._infer
    monkeypatch.setattr(
        base.CpuSession, "_infer", lambda self, x: infer(self, x) * (0.8 if self.backend.name == "openvino" else 1)
    )
    for _ in range(2):
        with pytest.raises(ParityError, match="openvino misses"):
            Runtime(micro_copy, "openvino")
    with Runtime(micro_copy, device="cpu") as runtime:
        assert runtime.backend == "onnxruntime-cpu"
    assert "Not using openvino" in caplog.text


def test_a_bundle_that_cannot_be_written_keeps_its_records_in_the_cache(micro_copy):
    (micro_copy / "engines").touch()  # Permissions would not stop root.
    with Runtime(micro_copy, device="cpu") as runtime:
        assert_close(runtime.predict(IMAGE).probability, MODEL.predict(IMAGE))
    assert len(list(cache_folder().glob("engines/*/passed-*.json"))) == 1
