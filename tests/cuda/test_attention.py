"""The kernel as export compiles it, and the launcher that has to agree with it."""

import ctypes
import re
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import AttentionStep, Port
from imlvit_deploy.cuda.attention import AttentionLayer, arguments, kernels_for
from imlvit_deploy.cuda.driver import Cuda
from imlvit_deploy.model.attention_shape import AttentionShape
from tests import fake_ptx

triton = pytest.importorskip("triton")

from imlvit_deploy.export.kernels import ARCHITECTURES, compile_kernel, write_kernels  # noqa: E402
from imlvit_deploy.model.deploy.kernel import attention  # noqa: E402
from tests.model.kernel_checks import LIMITS, RELEASED_SHAPES, SMALL_SHAPES, random_layer  # noqa: E402

TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("side", [14, 64])
def test_at_the_real_width_it_uses_tensor_cores_and_does_not_spill(architecture, dtype, side, tmp_path):
    compiled = compile_kernel(side, 64, dtype, architecture)
    assert TENSOR_CORES[architecture] in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 99 * 1024  # What the smallest of these GPUs gives a block.
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    assert re.search(r"REG:\d+ STACK:0 .*LOCAL:0 ", subprocess.check_output(command, text=True))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("side", [14, 64])
def test_the_launch_arguments_are_the_compiled_codes_parameters(architecture, side):
    compiled = compile_kernel(side, 64, "float16", architecture)
    ptx, facts = compiled.asm["ptx"], compiled.metadata
    step = SimpleNamespace(
        shape=AttentionShape(1, ("key_height", "key_width"), ("query_height", "query_width"), side, 64)
    )
    names, types = zip(*arguments(step, "qkv", "tables", "scratch", "output"), strict=True)
    assert names == (*(parameter.name for parameter in attention.params if not parameter.is_constexpr), 0, 0)
    declared = fake_ptx.parameters(ptx)
    assert [8 * ctypes.sizeof(kind) for kind in types] == [bits for _, bits in declared]
    assert not any(f"[{name}]" in ptx for name, _ in declared[-2:]), "it reads the pointers that are passed as null"
    assert re.search(r"\.reqntid (\d+)", ptx)[1] == str(32 * facts.num_warps) and facts.num_ctas == 1


def test_every_gpu_from_sm80_on_has_a_kernel_that_its_driver_takes(micro):
    bundle = Bundle(micro)
    best = {
        gpu: [kernel.file.partition("-14-")[2] for kernel in kernels_for(bundle, 14, gpu)]
        for gpu in (75, 89, 90, 103, 120)
    }
    assert best == {
        75: [],
        89: ["sm80.cubin", "sm80.ptx"],
        90: ["sm90.cubin", "sm80.ptx"],
        103: ["sm80.ptx"],
        120: ["sm80.ptx"],
    }
    assert ".version 8.0" in (micro / "attention-14-sm80.ptx").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("suffix", ["cubin", "ptx"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", SMALL_SHAPES[:3] + RELEASED_SHAPES)
def test_the_launcher_runs_the_compiled_kernel_in_a_cuda_graph_on_a_gpu(shape, dtype, suffix, tmp_path):
    batch, queries, keys, side, features = shape
    qkv, core, expected = random_layer(shape, getattr(torch, dtype), "cuda")
    output = torch.empty_like(expected, dtype=qkv.dtype)
    kernels = [
        kernel for kernel in write_kernels(tmp_path, side, features, dtype) if suffix == "cubin" or "ptx" in kernel.file
    ]
    tables = core.tables.cpu().view(torch.uint8).numpy().tobytes()
    bundle = SimpleNamespace(path=tmp_path, manifest=SimpleNamespace(kernels=kernels), read=lambda span: tables)
    ports = (Port("qkv", dtype, qkv.shape),), (Port("mixed", dtype, output.shape),)
    step, cuda = AttentionStep(*ports, AttentionShape(batch, keys, queries, side, features), None), Cuda()
    torch.cuda.synchronize()
    with cuda.current(), ExitStack() as resources:
        layer = AttentionLayer(cuda, resources, bundle, step, stream := cuda.stream(resources))
        addresses, scratch = (
            {"qkv": qkv.data_ptr(), "mixed": output.data_ptr()},
            cuda.memory(resources, layer.scratch_bytes),
        )
        cuda.call("cuGraphLaunch", cuda.capture(resources, stream, lambda: layer.launch(addresses, scratch)), stream)
        cuda.call("cuStreamSynchronize", stream)
    torch.testing.assert_close(output.float(), expected, rtol=0, atol=LIMITS[qkv.dtype])
