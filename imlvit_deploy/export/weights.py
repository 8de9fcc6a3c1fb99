"""The files that all of a bundle's graphs read their weights from."""

import json
from pathlib import Path

import onnx
import safetensors.torch
import torch
from torch import Tensor

from imlvit_deploy.bundle.manifest import REFERENCE, WEIGHTS
from imlvit_deploy.model.deploy.model import DeployModel
from imlvit_deploy.model.reference.checkpoint import NOTES
from imlvit_deploy.model.reference.model import ImlVit

ALIGNMENT = 64
TORCH_TYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.FLOAT16: torch.float16,
    onnx.TensorProto.BFLOAT16: torch.bfloat16,
}


class WeightStore:
    """Writes each tensor once. One that the rewrites left alone is read in fp32 from the reference's own file."""

    def __init__(self, folder: Path, reference: ImlVit, deploy: DeployModel, notes: dict[str, str]) -> None:
        self.folder = folder
        self.tensors = deploy.state_dict()
        self.placed: dict[tuple[str, int], onnx.TensorProto] = {}
        originals = reference.state_dict()
        content = safetensors.torch.save(originals, {NOTES: json.dumps(notes)})
        (folder / REFERENCE).write_bytes(content)
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        self.originals = {
            tensor.untyped_storage().data_ptr(): start + header[name]["data_offsets"][0] - tensor.data_ptr()
            for name, tensor in originals.items()
        }

    def initializer(self, name: str, data_type: int) -> onnx.TensorProto:
        if (name, data_type) not in self.placed:
            tensor = self.tensors[name].to(TORCH_TYPES[data_type])
            file, offset = self._place(tensor)
            proto = onnx.TensorProto(name=name, dims=tensor.shape, data_type=data_type)
            proto.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": file, "offset": offset, "length": tensor.nbytes}.items():
                proto.external_data.add(key=key, value=str(value))
            self.placed[name, data_type] = proto
        return self.placed[name, data_type]

    def _place(self, tensor: Tensor) -> tuple[str, int]:
        if (shift := self.originals.get(tensor.untyped_storage().data_ptr())) is not None:
            return REFERENCE, tensor.data_ptr() + shift
        with (self.folder / WEIGHTS).open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            offset = file.tell()
            file.write(tensor.flatten().view(torch.uint8).numpy().data)
        return WEIGHTS, offset
