"""What a bundle says about itself. docs/bundle.md describes the format."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from imlvit_deploy.model.config import Feed, ModelConfig, Precision, Size

KIND = "imlvit-deploy bundle"
FORMAT = 1
MAX_BATCH = 32

MANIFEST = "manifest.json"
MODEL = "model.onnx"
REFERENCE = "reference.safetensors"
WEIGHTS = "weights.bin"
ENGINES = "engines"
PROBES = "probes.npz"
INPUT = "image"
OUTPUT = "probability"

Form = Literal["hybrid", "folded", "masked", "flash", "tiled"]


@dataclass(frozen=True)
class Graph:
    """One static ONNX graph: (batch, height, width, 3) uint8 to (batch, height, width) float32."""

    height: int
    width: int
    batch: int
    precision: Precision
    form: Form
    file: str

    @property
    def size(self) -> Size:
        return Size(self.height, self.width)


@dataclass(frozen=True)
class Manifest:
    name: str
    standin: bool
    config: ModelConfig
    feed: Feed
    precision: Precision
    batch: int
    graphs: list[Graph]
    files: dict[str, str]
    """The SHA-256 of every other file."""
    versions: dict[str, str]
    parity: dict[str, dict[str, float]]
    longest_side: int | None = None
    """For a model trained on shrunken, padded photos: what a longer side is shrunk to, if not to the canvas."""
    source: str | None = None
    """The checkpoint's file name, without its folder."""
    source_sha256: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"kind": KIND, "format": FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        fields = {key: data[key] for key in cls.__dataclass_fields__ if key in data}
        fields["config"] = ModelConfig(**data["config"])
        fields["graphs"] = [Graph(**graph) for graph in data["graphs"]]
        return cls(**fields)
