"""Turning a traced template into one graph: its precision, batch size, attention form and weights."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from imlvit_deploy.bundle.manifest import Graph
from imlvit_deploy.export.forms import FORMS, MICROSOFT, Site
from imlvit_deploy.export.trace import OPSET, PLACEHOLDER
from imlvit_deploy.export.weights import WeightStore

ONNX_TYPES = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
BF16_OPSET = 22  # The first whose Conv takes bf16.
IR_VERSION = 10


def instantiate(template: onnx.ModelProto, spec: Graph, weights: WeightStore) -> onnx.ModelProto:
    source = template.graph
    data_type = ONNX_TYPES[spec.precision]
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in source.value_info}
    constants = {tensor.name: tensor for tensor in source.initializer}
    graph = helper.make_graph([], "imlvit", source.input[:1], source.output)
    for end in (graph.input[0], graph.output[0]):
        end.type.tensor_type.shape.dim[0].dim_value = spec.batch

    def retyped(original: int) -> int:
        return data_type if original == TensorProto.FLOAT16 else original

    for node in source.node:
        if node.domain == PLACEHOLDER:
            queries, features = shapes[node.input[0]][2:]
            site = Site(node, queries, shapes[node.input[3]][3], features, dtype)
            FORMS[spec.form](site, *node.input)
            site.nodes[-1].output[0] = node.output[0]
            graph.node.extend(site.nodes)
        else:
            graph.node.append(node)
            node = graph.node[-1]
            if node.op_type == "Cast":
                target = next(attribute for attribute in node.attribute if attribute.name == "to")
                target.i = retyped(target.i)
            elif node.op_type in ("Reshape", "Resize"):
                # The deploy model keeps the batch in the first axis, and these two alone spell that axis out.
                shape = numpy_helper.to_array(constants[node.input[-1]]).copy()
                shape[0] *= spec.batch if shape[0] > 0 else 1
                node.input[-1] = "shape_" + "_".join(map(str, shape))
                constants[node.input[-1]] = numpy_helper.from_array(shape)

    for name in sorted(constants.keys() & {name for node in graph.node for name in node.input}):
        value = numpy_helper.to_array(constants[name])
        graph.initializer.append(
            numpy_helper.from_array(value.astype(dtype) if value.dtype == np.float16 else value, name)
        )
    graph.initializer.extend(
        weights.initializer(value.name, retyped(value.type.tensor_type.elem_type)) for value in source.input[1:]
    )
    opsets = {"": BF16_OPSET if spec.precision == "bf16" else OPSET} | ({MICROSOFT: 1} if spec.form == "flash" else {})
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION, producer_name="imlvit-deploy")
