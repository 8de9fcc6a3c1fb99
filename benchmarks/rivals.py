"""What a user would do instead with the plain reference, each with its best settings, and the machine's ceiling."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from imlvit_deploy.backends import select
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import INPUT, MANIFEST, OUTPUT, PROBES, REFERENCE, WEIGHTS, Graph
from imlvit_deploy.commands.bench.runners import Images, Runner
from imlvit_deploy.system.files import sha256, write_json

PRODUCT_SIDE = {"cpu": 4096, "cuda": 8192}


def plain_model(bundle: Bundle, precision: str) -> Any:
    """The reference with the deploy graph's contract, so that both do the same work from array to mask."""
    import torch

    from imlvit_deploy.model.deploy.layers import DTYPES
    from imlvit_deploy.runtime.reference import load_reference

    class Plain(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = load_reference(bundle).to(DTYPES[precision])

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return self.model(self.model.prepare(images.float()))[:, 0].float().sigmoid()

    return Plain().eval()


class TorchRunner(Runner):
    def __init__(self, bundle: Path, precision: str, device: str, compiled: bool) -> None:
        os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages: the scores are allocated again in every block.
        import torch

        from imlvit_deploy.model.deploy.attention import sdpa
        from imlvit_deploy.model.reference.encoder import Attention

        self.torch, self.precision, self.device = torch, precision, device
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        self.model = plain_model(Bundle(bundle), precision).to(device)
        self.side = self.model.model.config.canvas
        if compiled:
            Attention.attend = lambda _, q, k, v, rows, columns: sdpa(q, k, v, rows[..., 0], columns[..., 0, :])
            self.model = torch.compile(self.model, mode="max-autotune", dynamic=False)  # Includes CUDA graphs.

    def predict(self, images: Images) -> list[np.ndarray]:
        torch, (height, width, _) = self.torch, images[0].shape
        with torch.inference_mode():
            canvas = torch.zeros(len(images), self.side, self.side, 3, dtype=torch.uint8, device=self.device)
            canvas[:, :height, :width] = torch.from_numpy(np.stack(images)).to(self.device)
            return list(self.model(canvas)[:, :height, :width].cpu().numpy())


def export_as_it_is(bundle: Bundle, folder: Path, precision: Any, batches: list[int]) -> Path:
    """The plain model's ONNX, laid out as a bundle so that it gets our pinned buffers and CUDA graphs too."""
    import torch

    folder.mkdir()
    side, graphs = bundle.manifest.config.canvas, []
    for batch in batches:
        graphs.append(Graph(side, side, batch, precision, "hybrid", f"plain-b{batch}.onnx"))
        example = (torch.zeros(batch, side, side, 3, dtype=torch.uint8),)
        names = {"input_names": [INPUT], "output_names": [OUTPUT], "opset_version": 22 if precision == "bf16" else 20}
        torch.onnx.export(
            plain_model(bundle, precision),
            example,
            folder / graphs[-1].file,
            external_data=False,
            verbose=False,
            **names,
        )
    for name in (REFERENCE, WEIGHTS, PROBES):
        (folder / name).touch()
    files = {path.name: sha256(path) for path in folder.iterdir()}
    write_json(folder / MANIFEST, replace(bundle.manifest, graphs=graphs, files=files).to_json())
    return folder


class AsItIsRunner(Runner):
    def __init__(self, folder: Path, backend: str, device: str) -> None:
        self.bundle, self.device = Bundle(folder), device
        self.backend = select(backend, device)[0][0].open()
        self.precision = self.backend.precision(self.bundle)
        self.sessions: dict[int, Any] = {}

    def load(self, images: Images) -> None:
        if len(images) not in self.sessions:
            graph = next(graph for graph in self.bundle.manifest.graphs if graph.batch == len(images))
            self.sessions[len(images)] = self.backend.load(self.bundle, graph)

    def predict(self, images: Images) -> list[np.ndarray]:
        self.load(images)
        return self.sessions[len(images)].run(images)


def product_rate(precision: str, device: str) -> float:
    """The best FLOP/s of a large matrix product: in torch's BLAS, in a 1x1 convolution, or in ONNX Runtime."""
    import torch

    from imlvit_deploy.model.deploy.layers import DTYPES

    side = PRODUCT_SIDE[device]
    torch.backends.cudnn.allow_tf32 = False
    a, b = torch.randn(2, side, side).to(device, DTYPES[precision])
    pixels, filters = a.view(1, 64, -1, side).permute(0, 3, 1, 2), b[:, :, None, None]
    products = [lambda: a @ b, lambda: torch.nn.functional.conv2d(pixels, filters)]
    if (device, precision) == ("cpu", "fp32"):
        products.append(_onnx_product(a.numpy(), b.numpy()))
    best = float("inf")
    for product in products * 5:
        start = time.perf_counter()
        product()
        if device == "cuda":
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best


def _onnx_product(a: np.ndarray, b: np.ndarray) -> Any:
    """ONNX Runtime's, with one matrix packed beforehand."""
    from onnx import TensorProto, helper, numpy_helper

    from imlvit_deploy.backends.onnxruntime import CPU, import_onnxruntime

    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, a.shape)] for name in "ac"]
    graph = helper.make_graph(
        [helper.make_node("MatMul", "ab", "c")], "product", *ends, [numpy_helper.from_array(b, "b")]
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    session = import_onnxruntime().InferenceSession(model.SerializeToString(), providers=[CPU])
    return lambda: session.run(None, {"a": a})


def counted_flops(bundle: Bundle) -> dict[str, int]:
    """The products' work for one image, in the plain model and in each graph. Folding's extra work is not counted."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from imlvit_deploy.model.deploy.model import DeployModel

    plain = plain_model(bundle, "fp32")
    deploy = DeployModel(plain.model).to("meta")
    models = {"plain": (plain.to("meta"), bundle.sizes[-1])} | {str(size): (deploy, size) for size in bundle.sizes}
    counts = {}
    for name, (model, size) in models.items():
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, *size, 3, dtype=torch.uint8, device="meta"))
        counts[name] = counter.get_total_flops()
    return counts
