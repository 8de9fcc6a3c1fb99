"""A bundle that the first release wrote still opens, whole."""

import numpy as np
import onnx
import pytest

from imlvit_deploy import Runtime
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.model.config import ModelConfig
from imlvit_deploy.model.reference.sources import standin
from tests.support import assert_close, picture, python, save

MODEL = standin(ModelConfig(64, 12, 4))
IMAGE = picture(50, 64)
WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = sys.modules['onnx'] = None; from imlvit_deploy.cli import main; main()"
)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_it_runs_without_torch(format1, tmp_path, backend):
    options = ("--bundle", format1, "--backend", backend, "--device", "cpu")
    predict = ("predict", save(tmp_path / "a.png", IMAGE), "--output", tmp_path / "out", "--probabilities")
    for command in (predict, ("verify",)):
        done = python("-c", WITHOUT_TORCH, *command, *options)
        assert done.returncode == 0, done.stderr
    assert_close(np.load(tmp_path / "out/a.png.probability.npy"), MODEL.predict(IMAGE))


def test_it_keeps_its_identity_and_its_batch(format1):
    bundle = Bundle(format1)
    assert (bundle.identity, bundle.manifest.batch, bundle.manifest.format) == ("14fdc7856e38c9dd", 2, 1)


def test_it_runs_in_tensorrt(format1, fake_gpu, cli):
    fake_gpu.graph_folders.append(format1)
    assert cli("build", "--bundle", format1, "--target", "sm89").code == 0
    with Runtime(format1) as runtime:
        assert runtime.backend == "tensorrt-rtx"
        for result in runtime.predict_many([IMAGE] * 3):
            assert_close(result.probability, MODEL.predict(IMAGE), 0.02)


def test_it_goes_into_a_triton_repository_and_exports_again(format1, cli, tmp_path):
    assert cli("triton", "--bundle", format1, "--output", tmp_path / "repo", "--onnx").code == 0
    onnx.checker.check_model(tmp_path / "repo/imlvit/1/model.onnx/model.onnx")
    refusal = cli("package", "--bundle", format1, "--for", "cpu", "--output", tmp_path / "slim")
    assert refusal.code == 1 and f"export --checkpoint {format1}/reference.safetensors" in refusal.err
