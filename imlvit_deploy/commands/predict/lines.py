"""A line of `results.jsonl`, and what its files are called. docs/predict.md describes the fields."""

import json
from pathlib import PurePath
from typing import Any, TypeVar

import msgspec

from imlvit_deploy.commands.predict import STATE
from imlvit_deploy.images.fit import Fit
from imlvit_deploy.system.files import digest

T = TypeVar("T")

SUFFIXES = {"mask": ".mask.png", "probability": ".probability.npy", "overlay": ".overlay.jpg"}
"""The kinds of file that are for the user."""
PICTURES = {"thumbnail": "thumbnails", "photo": "photos", "heat": "heat-maps"}
"""The kinds of file that are for the report, and the folder of each."""


def output_file(name: str, kind: str) -> str:
    if kind in PICTURES:
        return f"{STATE}/{PICTURES[kind]}/{digest(name)}.jpg"
    return name + SUFFIXES[kind]


def page_name(name: str, page: int | None) -> str:
    return name if page is None else f"{name}.page{page}"


def _check_inside(file: str) -> None:
    """Files are moved and removed on the word of a line, which must not lead out of the output folder."""
    path = PurePath(file)
    if path.anchor or ".." in path.parts or not path.parts:
        raise ValueError(f"{file} is outside the output folder")


class Output(msgspec.Struct):
    file: str
    sha256: str

    def __post_init__(self) -> None:
        _check_inside(self.file)


class Region(msgspec.Struct, omit_defaults=True):
    x: int
    y: int
    width: int
    height: int
    pixels: int
    mean_probability: float | None = None
    max_probability: float | None = None


class Line(msgspec.Struct, omit_defaults=True, kw_only=True):
    """What became of one image, page or other file. A field at its default is left out of the JSON."""

    path: str
    name: str
    """What the outputs are called, before their suffixes."""
    page: int | None = None
    """Counted from 1, and only in a file of several pages."""
    pages: int | None = None

    # From `Result.to_dict()`. Version 0.1 wrote no score and no threshold.
    width: int | None = None
    height: int | None = None
    fit: Fit | None = None
    orientation: int | None = None
    threshold: float | None = None
    score: float | None = None
    tampered_fraction: float | None = None
    max_probability: float | None = None
    region_count: int | None = None
    regions: list[Region] | None = None

    bundle: str | None = None
    standin: bool = False
    computed_in: str | None = None
    outputs: dict[str, Output] = {}

    error: str | None = None
    passed_over: bool = False
    size: int | None = None
    """In bytes, for a file that was passed over. Such a file is not hashed."""
    last_error: str | None = None
    """Why the last attempt to renew this result failed."""
    displaced_from: str | None = None
    """The name that this line had until another file took it."""

    sha256: str | None
    settings: str
    """Stands for the bundle and the options."""

    def __post_init__(self) -> None:
        _check_inside(self.name)
        figures = (self.width, self.height, self.fit, self.tampered_fraction, self.max_probability)
        if self.error is None and None in figures:
            raise ValueError("it has neither a result nor an error")
        if not self.outputs.keys() <= SUFFIXES.keys() | PICTURES.keys():
            raise ValueError("it has an unknown kind of output")

    @property
    def is_result(self) -> bool:
        return self.error is None

    @property
    def content(self) -> tuple[str | None, int | None, int | None]:
        """Equal for two lines about the same bytes."""
        return self.sha256, self.size, self.page

    def failed(self, error: str) -> "Line":
        """A line about the same input, with `error` in place of any result."""
        about = {field: getattr(self, field) for field in ("path", "name", "page", "pages", "sha256", "settings")}
        return Line(**about, error=error)


# msgspec's own JSON refuses the lone surrogates by which Python holds a file name that is not UTF-8.
def to_json(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value), allow_nan=False)


def from_json(text: str | bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)
