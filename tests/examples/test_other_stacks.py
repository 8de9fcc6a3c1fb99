"""Triton Inference Server."""

import runpy

import onnx
import pytest

from imlvit_deploy import Runtime
from imlvit_deploy.backends.onnxruntime import CPU, import_onnxruntime, session_options
from imlvit_deploy.images.read import read_photo
from tests.support import ROOT, orientation_tag, picture, save


@pytest.mark.parametrize("name", ["tiny", "stretched"])
def test_a_triton_repository_describes_its_graph_and_the_client_feeds_it(cli, request, tmp_path, name):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    bundle = request.getfixturevalue(name)
    assert cli("triton", "--bundle", bundle, "--output", tmp_path / "repo", "--onnx").code == 0
    config = text_format.Parse((tmp_path / "repo/imlvit/config.pbtxt").read_text(), schema.ModelConfig())
    model = tmp_path / "repo/imlvit/1/model.onnx"
    graph = onnx.load(model).graph
    assert (config.name, config.platform, config.max_batch_size) == ("imlvit", "onnxruntime_onnx", 0)
    types = {onnx.TensorProto.UINT8: schema.TYPE_UINT8, onnx.TensorProto.FLOAT: schema.TYPE_FP32}
    for declared, value in zip((*config.input, *config.output), (*graph.input, *graph.output), strict=True):
        tensor = value.type.tensor_type
        assert (declared.name, declared.data_type) == (value.name, types[tensor.elem_type])
        assert list(declared.dims) == [dim.dim_value for dim in tensor.shape.dim]

    client = runpy.run_path(str(ROOT / "export/triton_client.py"))
    path = save(tmp_path / "a.png", picture(300, 700), exif=orientation_tag(6))
    fitted, canvases = client["canvases_for"](read_photo(path), config)
    (answer,) = import_onnxruntime().InferenceSession(model, session_options(), [CPU]).run(None, {"image": canvases})
    with Runtime(bundle, device="cpu") as runtime:
        assert (client["mask_from"](answer, fitted) != runtime.predict(path).mask).mean() < 0.003


def test_triton_overwrites_nothing_and_refuses_stand_ins_and_odd_names(cli, micro, standin_bundle, tmp_path):
    (tmp_path / "imlvit").mkdir()
    assert "exists" in cli("triton", "--bundle", micro, "--output", tmp_path).err
    assert "--allow-standin" in cli("triton", "--bundle", standin_bundle, "--output", tmp_path, "--name", "a").err
    assert "name takes" in cli("triton", "--bundle", micro, "--output", tmp_path, "--name", 'a"b').err
    assert [path.name for path in tmp_path.iterdir()] == ["imlvit"]
