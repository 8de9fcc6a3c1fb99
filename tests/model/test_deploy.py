"""The rewrites are exact, at every size, in torch and in every ONNX form."""

from contextlib import closing
from functools import cache

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from imlvit_deploy import Runtime
from imlvit_deploy.backends import named
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.export.writer import export
from imlvit_deploy.model.config import ModelConfig
from imlvit_deploy.model.deploy.model import DeployModel
from imlvit_deploy.model.reference.checkpoint import Checkpoint
from imlvit_deploy.model.reference.sources import standin
from tests.support import assert_close, oracle_images, oracle_model, picture

NEAR_A_BOUNDARY = st.sampled_from([1, 191, 192, 193, 223, 224, 225, 383, 384, 385, 447, 448, 449, 511, 512])


@cache
def deploy(case):
    return DeployModel(oracle_model(case))


@pytest.fixture(scope="module", params=["openvino", "onnxruntime"])
def cpu(request, tiny):
    pytest.importorskip(request.param)
    with Runtime(tiny, request.param, device="cpu") as runtime:
        yield runtime


@settings(max_examples=30)
@given(st.sampled_from(["tiny-bn", "tiny-ln"]), st.integers(1, 512), st.integers(1, 512))
def test_skipping_work_is_exact_at_any_size(case, height, width):
    image = picture(height, width)
    assert_close(deploy(case)(torch.from_numpy(image)[None])[0][0].numpy(), oracle_model(case).predict(image), 2e-5)


@pytest.mark.parametrize("side", [145, 146, 147, 150, 158, 159])
def test_the_margin_is_exact_where_it_steps(side):
    image = picture(side, 300 - side)
    actual = deploy("tiny-bn")(torch.from_numpy(image)[None])[0][0].numpy()
    assert_close(actual, oracle_model("tiny-bn").predict(image), 2e-5)


@given(NEAR_A_BOUNDARY, NEAR_A_BOUNDARY)
def test_the_runtime_is_exact_on_both_sides_of_every_boundary(cpu, height, width):
    image = picture(height, width)
    assert_close(cpu.predict(image).probability, oracle_model("tiny-bn").predict(image), 2e-5)


def test_the_runtime_matches_the_authors_code(cpu):
    for image, expected in oracle_images("tiny-bn"):
        assert_close(cpu.predict(image).probability[::5, ::5], expected)


def test_a_layer_norm_head_and_a_canvas_off_the_pyramids_grid_export(tmp_path):
    model = standin(ModelConfig(canvas=160, width=48, channels=16, head_norm="LN"))
    export(Checkpoint(model, "ln"), tmp_path / "ln", "fp32")
    with Runtime(tmp_path / "ln", "onnxruntime", device="cpu") as runtime:
        assert_close(runtime.predict(picture(99, 160)).probability, model.predict(picture(99, 160)))


def test_the_smallest_graph_is_chosen_and_loaded_on_first_use(tiny):
    chosen = {
        (192, 1): (192, 192),
        (193, 1): (224, 448),
        (225, 1): (384, 512),
        (385, 1): (512, 384),
        (385, 385): (512, 512),
    }
    with Runtime(tiny, device="cpu") as runtime:
        assert not runtime.graphs.sessions
        for shape, graph in chosen.items():
            runtime.predict(picture(*shape))
            assert list(runtime.graphs.sessions)[-1] == (graph, 1)
        assert len({id(session.steps[1]) for session in runtime.graphs.sessions.values()}) == 1


@pytest.mark.parametrize("form", ["kernel", "hybrid", "masked", "flash"])
def test_every_gpu_graph_matches_the_reference_and_keeps_a_batch_apart(tiny, form):
    bundle = Bundle(tiny)
    with closing(named("emulated").open()) as backend:
        for size in bundle.sizes:
            graph, images = bundle.graphs(size, 2)["fp16", form], [picture(*size, seed) for seed in (1, 2)]
            for seed, probability in enumerate(backend.load(bundle, graph).run(images), 1):
                assert Parity.between(probability, reference_answer(*size, seed)).passes("fp16")
            for stage in graph.stages if form != "flash" else ():
                onnx.checker.check_model(tiny / stage.file, full_check=True)


@cache
def reference_answer(height, width, seed):
    return oracle_model("tiny-bn").predict(picture(height, width, seed))
