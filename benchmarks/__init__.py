"""Measurements behind the figures in docs/. Run each from the repository root: python -m benchmarks.<name>."""

from pathlib import Path
from typing import Any

from imlvit_deploy.commands.bench.run import machine
from imlvit_deploy.model.config import ModelConfig, Precision
from imlvit_deploy.system.files import write_json

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
SMALL_MODEL = ModelConfig(canvas=128, width=48, channels=16)
"""Quick enough for ten thousand calls on a CPU, and for everything around the model to show."""


def standin_bundle(
    folder: Path, config: ModelConfig | None = None, precision: Precision = "fp16", batch: int = 1
) -> Path:
    """Speed does not depend on the weights' values."""
    from imlvit_deploy.export.writer import export
    from imlvit_deploy.model.reference.checkpoint import Checkpoint
    from imlvit_deploy.model.reference.sources import standin

    export(Checkpoint(standin(config or ModelConfig()), "standin", standin=True), folder, precision, batch)
    return folder


def record(name: str, figures: dict[str, Any]) -> None:
    write_json(RESULTS / f"{name}.json", figures | machine())
    print(f"Wrote {RESULTS / name}.json")
