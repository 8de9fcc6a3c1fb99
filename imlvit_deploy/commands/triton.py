"""Writing a model repository for Triton Inference Server."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from imlvit_deploy.bundle import store
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import INPUT, MODEL, OUTPUT, REFERENCE, WEIGHTS
from imlvit_deploy.errors import InputError
from imlvit_deploy.system.files import sha256

CONFIG = """\
name: "{name}"
platform: "{platform}"
# The graph is static, so the batch is the first of its dims and every request carries a whole one.
max_batch_size: 0
input [{{ name: "{input}" data_type: TYPE_UINT8 dims: [{dims}, 3] }}]
output [{{ name: "{output}" data_type: TYPE_FP32 dims: [{dims}] }}]
parameters {{ key: "feed" value {{ string_value: "{feed}" }} }}
"""


class Plan(NamedTuple):
    path: Path
    built_for: str


def verified_plan(bundle: Bundle) -> Plan | None:
    """The newest whole-canvas engine that has passed parity. The server can't load those of `tensorrt-rtx`."""
    found = store.records(bundle, f"passed-tensorrt-{bundle.sizes[-1]}-b{bundle.manifest.batch}-*")
    for _, record in sorted(found, key=lambda item: -item[0].stat().st_mtime):
        if record.get("bundle") == bundle.identity:
            for folder in store.folders(bundle):
                path = folder / record["engine"]["file"]
                if path.is_file() and sha256(path) == record["engine"]["sha256"]:
                    return Plan(path, f"TensorRT {record['version']} on {record['device']}")
    return None


def write_repository(bundle: Bundle, repository: Path, name: str, onnx: bool = False) -> Plan | None:
    """Add the model `name` to a repository. Returns the plan that it serves, or None if it serves ONNX."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
        raise InputError(f"A model's name takes letters, digits, '_', '.' and '-', not {name!r}.")
    target = repository / name
    if target.exists():
        raise InputError(f"{target} exists. Remove it, or choose another --name.")
    manifest, plan = bundle.manifest, None if onnx else verified_plan(bundle)
    if plan:
        copies = {"model.plan": plan.path}
    else:  # The server reads a graph with external weights from a folder named like the file.
        files = [MODEL, WEIGHTS, *([REFERENCE] if REFERENCE.encode() in (bundle.path / MODEL).read_bytes() else [])]
        copies = {f"model.onnx/{file}": bundle.path / file for file in files}
    config = CONFIG.format(
        name=name,
        platform="tensorrt_plan" if plan else "onnxruntime_onnx",
        input=INPUT,
        output=OUTPUT,
        dims=f"{manifest.batch}, {manifest.config.canvas}, {manifest.config.canvas}",
        feed=manifest.feed,
    )
    repository.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=repository) as scratch:
        model = Path(scratch, name)
        for file, source in copies.items():
            (model / "1" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, model / "1" / file)
        (model / "config.pbtxt").write_text(config)
        model.rename(target)
    return plan
