"""Lower precision on a CPU, chosen for each model and machine."""

import onnx
import pytest

from imlvit_deploy import Runtime
from imlvit_deploy.backends import named
from imlvit_deploy.backends.cpu import CpuSession
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.bundle.precisions import PRECISIONS
from imlvit_deploy.export.writer import export
from imlvit_deploy.model.config import Size
from tests.support import assert_close, gentle_checkpoint, picture

MODEL = gentle_checkpoint().model
IMAGE = picture(128, 128)
with_bf16 = pytest.mark.skipif(not named("openvino").open().has_bf16, reason="this CPU has no bf16")


@pytest.fixture
def bundle(ladder, tmp_path):
    export(gentle_checkpoint(), tmp_path / "bundle")
    for record in tmp_path.glob("bundle/engines/checked-*"):
        record.unlink()
    return tmp_path / "bundle"


@with_bf16
@pytest.mark.parametrize(
    ("marginal", "expected"),
    [([], "bf16-blocks"), (["bf16-blocks"], "bf16-mlps"), (["bf16-blocks", "bf16-mlps"], "fp32")],
)
def test_the_first_step_that_passes_with_the_margin_is_taken(bundle, monkeypatch, marginal, expected):
    compute, answer = CpuSession.compute, Bundle(bundle).probes(Size(128, 128))[0].probability

    def with_one_pixel_just_inside_the_limit(self, canvas):
        tensors = compute(self, canvas)
        if self.graph.precision in marginal:
            tensors["probability"][0, 0, 0] = answer[0, 0] + 0.045
        return tensors

    monkeypatch.setattr(CpuSession, "compute", with_one_pixel_just_inside_the_limit)
    with Runtime(bundle, "openvino") as runtime:
        parity = Parity.between(runtime.predict(IMAGE).probability, MODEL.predict(IMAGE))
        assert runtime.precision == expected and parity.passes("fp16")
        assert parity.passes("fp32") == (expected == "fp32")
        assert all(trial.parity.passes("fp16") for trial in runtime.graphs.gate.found[(128, 128), 1].trials)


def test_a_steep_model_gets_no_allowance_for_a_step_that_its_user_did_not_ask_for(ladder, tmp_path):
    checkpoint = gentle_checkpoint()
    for tensor in checkpoint.model.predict_head.linear_predict.parameters():
        tensor *= 50
    assert export(checkpoint, tmp_path / "steep").steepness > 10
    with Runtime(tmp_path / "steep", "openvino") as runtime:
        assert runtime.precision == "fp32"


@with_bf16
@pytest.mark.parametrize("colour", [0, 255, (40, 90, 200)])
def test_an_image_with_a_large_flat_area_runs_in_fp32(bundle, cli, colour):
    bordered = IMAGE.copy()
    bordered[:32] = colour
    with Runtime(bundle, "openvino") as runtime:
        assert runtime.precision == "bf16-blocks" and not runtime.graphs.exact.sessions
        assert_close(runtime.predict(bordered).probability, MODEL.predict(bordered))
        assert not Parity.between(runtime.predict(IMAGE).probability, MODEL.predict(IMAGE)).passes("fp32")
    done = cli("verify", "--bundle", bundle, "--device", "cpu")
    assert done.code == 0 and "computes in bf16-blocks" in done.out and "computes in fp32" in done.out


def test_fp32_can_be_asked_for(bundle, cli):
    with Runtime(bundle, device="cpu", precision="fp32") as runtime:
        assert runtime.precision == "fp32"
        assert_close(runtime.predict(IMAGE).probability, MODEL.predict(IMAGE))
    assert "computes in fp32" in cli("verify", "--bundle", bundle, "--device", "cpu", "--precision", "fp32").out


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=with_bf16)])
def test_the_other_bundles_compute_in_their_own_precision(tmp_path, precision):
    export(gentle_checkpoint(), tmp_path / "bundle", precision)
    with Runtime(tmp_path / "bundle", "openvino") as runtime:
        parity = Parity.between(runtime.predict(IMAGE).probability, MODEL.predict(IMAGE))
        assert runtime.precision == precision and parity.passes(precision)
        assert parity.passes("fp32") == (precision == "fp32")


def test_a_step_that_is_too_coarse_for_the_model_is_not_shipped(ladder, tmp_path):
    checkpoint = gentle_checkpoint()
    mlp = checkpoint.model.encoder_net.blocks[6].mlp
    mlp.fc1.bias += 20  # A large constant in the hidden layer, which the next bias takes out again.
    mlp.fc2.bias -= 20 * mlp.fc2.weight.sum(1)
    manifest = export(checkpoint, tmp_path / "bundle")
    assert {graph.precision for graph in manifest.graphs} == {"fp16", "fp32"}
    assert not list(tmp_path.glob("bundle/*bf16*"))


@pytest.mark.parametrize("precision", ["bf16-blocks", "bf16-mlps"])
def test_the_pixels_the_residual_stream_the_norms_and_the_logits_stay_in_fp32(bundle, precision):
    rounded = set()
    for stage in Bundle(bundle).graphs((128, 128))[precision, "tiled"].stages:
        graph = onnx.shape_inference.infer_shapes(onnx.load(bundle / stage.file, load_external_data=False)).graph
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            if types[node.output[0]] == onnx.TensorProto.BFLOAT16:
                assert node.op_type != "LayerNormalization"
                rounded.add(node.name.partition("/")[0])
    assert len(rounded) >= 36 and all(".mlp" in layer or ".attn." in layer for layer in rounded)
    assert all(PRECISIONS[precision].type_of(layer) == "bfloat16" for layer in rounded)
