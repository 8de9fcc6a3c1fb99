"""Running a half-precision graph on a CPU with a GPU's rounding and overflow.

A CPU runtime computes such a graph in fp32 and hides both. So the graph is rewritten to fp32 here, with each value
that was half precision rounded to it and back.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from imlvit_deploy.backends.onnxruntime import CPU, import_onnxruntime, session_options
from imlvit_deploy.bundle.manifest import INPUT

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
MOVES_ONLY = {"Reshape", "Transpose", "Slice", "Pad", "Concat", "Split", "Where", "Expand", "Gather", "Unsqueeze"}


class Rounded:
    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self.session: Any = None
        self.model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
        graph = self.model.graph
        types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        self.rounded: list[onnx.NodeProto] = []
        nodes = []
        for tensor in graph.initializer:
            if tensor.data_type in HALVES:
                nodes.append(_cast(f"{tensor.name}/half", tensor.name, TensorProto.FLOAT))
                tensor.name += "/half"
        for node in graph.node:
            nodes.append(node)
            name = node.output[0]
            if types.get(name) in HALVES and node.op_type not in MOVES_ONLY:
                if node.op_type in ("Cast", "Constant"):
                    node.output[0] = f"{name}/half"
                else:
                    node.output[0] = f"{name}/exact"
                    nodes.append(_cast(f"{name}/exact", f"{name}/half", types[name]))
                nodes.append(_cast(f"{name}/half", name, TensorProto.FLOAT))
                self.rounded.append(helper.make_node(node.op_type, [], [name], node.name))
        self.model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))

    def run(self, image: np.ndarray) -> np.ndarray:
        """The probabilities for an image of the graph's size."""
        return self.run_batch(image[None])[0]

    def run_batch(self, images: np.ndarray) -> np.ndarray:
        self.session = self.session or self._open(self.model)
        return self.session.run(None, {INPUT: images})[0]

    def first_overflow(self, image: np.ndarray) -> str | None:
        """The layer in which a value first leaves the half-precision range."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        watched = [node for node in self.rounded if node.op_type != "Constant"]
        for node in watched:
            total = f"{node.output[0]}/total"
            model.graph.node.append(helper.make_node("ReduceSum", node.output, [total], keepdims=0))
            model.graph.output.append(helper.make_tensor_value_info(total, TensorProto.FLOAT, []))
        self.session = None  # Two would double the memory.
        totals = self._open(model).run(None, {INPUT: image[None]})[1:]
        return next(
            (n.name.partition("/")[0] for n, t in zip(watched, totals, strict=True) if not np.isfinite(t)), None
        )

    def _open(self, model: onnx.ModelProto) -> Any:
        ort, options = import_onnxruntime(), session_options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # It would drop the casts.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.folder))
        return ort.InferenceSession(model.SerializeToString(), options, [CPU])


def _cast(source: str, target: str, data_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=data_type)
