"""The Triton kernel against plain attention. Run as a program, it uses Triton's interpreter; see test_kernel.py."""

import sys

import torch

from imlvit_deploy.backends.torch import kernel_model
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.model.deploy.attention import Positions, StaticWindows
from imlvit_deploy.model.deploy.kernel import attend

# Batch, the queries' grid, the keys' grid, the window's side, and the head size.
SMALL_SHAPES = [
    (1, (16, 16), (16, 16), 14, 8),
    (2, (14, 28), (14, 28), 14, 64),
    (2, (16, 16), (16, 16), 16, 16),
    (1, (4, 12), (32, 32), 32, 64),
    (3, (10, 10), (10, 10), 10, 8),
    (1, (8, 8), (8, 8), 14, 4),
    (1, (2, 4), (64, 64), 64, 64),
]
RELEASED_SHAPES = [
    (1, (64, 64), (64, 64), 14, 64),
    (1, (28, 28), (28, 28), 14, 64),
    (1, (64, 64), (64, 64), 64, 64),
    (1, (28, 28), (64, 64), 64, 64),
    (2, (48, 60), (64, 64), 64, 64),
]
LIMITS = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def check(shape, dtype, device):
    batch, queries, keys, side, features = shape
    torch.manual_seed(side)
    q, k, v = (torch.randn(batch, *grid, 12 * features).to(device, dtype) for grid in (queries, keys, keys))
    positions = Positions(*torch.randn(2, 2 * side - 1, features) * 0.15).to(device, dtype)
    actual = attend(q, k, v, positions)
    expected = StaticWindows()(q.float(), k.float(), v.float(), positions.float())
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=LIMITS[dtype])


def check_model(path):
    """The torch back end's model, traced whole by torch.compile."""
    bundle = Bundle(path)
    image, expected = bundle.probes(bundle.sizes[-1])[0]
    model = torch.compile(kernel_model(bundle), fullgraph=True, dynamic=False, backend="aot_eager")
    with torch.no_grad():
        Parity.between(model(torch.from_numpy(image)[None])[0].numpy(), expected).enforce("fp16", "The model")


if __name__ == "__main__":
    for shape in SMALL_SHAPES:
        check(shape, torch.float32, "cpu")
    check(SMALL_SHAPES[0], torch.float16, "cpu")
    check_model(sys.argv[1])
