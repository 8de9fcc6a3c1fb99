import os
import re
import subprocess

import pytest
import torch

from tests.support import python

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from imlvit_deploy.model.deploy.kernel import TILINGS, constants, kernel  # noqa: E402
from tests.kernel_checks import RELEASED_SHAPES, SMALL_SHAPES, check  # noqa: E402

TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def test_it_matches_plain_attention_in_the_interpreter(micro):
    done = python("-m", "tests.kernel_checks", micro, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("shape", RELEASED_SHAPES)
def test_it_compiles_to_tensor_cores_without_spills(architecture, precision, shape, tiling, tmp_path):
    _, queries, keys, side, features = shape
    q, k = (torch.empty(1, *grid, 12 * features, dtype=TYPES[precision]) for grid in (queries, keys))
    fixed = constants(q, k, side) | tiling.kwargs
    options = {"num_warps": tiling.num_warps, "num_stages": tiling.num_stages, "enable_fp_fusion": True}
    signature = {name: "constexpr" if name in fixed else f"*{precision}" for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
    compiled = triton.compile(
        ASTSource(kernel, signature, fixed, aligned), GPUTarget("cuda", architecture, 32), options
    )
    ptx = compiled.asm["ptx"]
    assert ("wgmma.mma_async" if architecture == 90 else "mma.sync") in ptx
    assert compiled.metadata.shared <= 99 * 1024  # What the smallest of these GPUs gives a block.
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"], text=True
    )
    assert re.search(r"REG:\d+ STACK:0 .*LOCAL:0 ", usage)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("shape", SMALL_SHAPES + RELEASED_SHAPES)
def test_it_matches_plain_attention_on_a_gpu(shape, precision):
    check(shape, TYPES[precision], "cuda")
