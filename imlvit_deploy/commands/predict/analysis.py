"""From input files to lines, whose files wait in the staging folder. This process and Ray's workers run the same."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from imlvit_deploy.commands.predict.allocator import decode_into_large_blocks
from imlvit_deploy.commands.predict.lines import Line
from imlvit_deploy.commands.predict.staging import stage
from imlvit_deploy.errors import InputError
from imlvit_deploy.images import formats
from imlvit_deploy.images.read import EncodedImage, in_memory, page_count, reading
from imlvit_deploy.runtime.result import Result
from imlvit_deploy.runtime.runtime import Runtime
from imlvit_deploy.system.allocator import return_freed_memory
from imlvit_deploy.system.threads import ordered_map

MAX_FILE_BYTES = 4 * 2**30
CHECK_HEADER_ABOVE = 64 * 2**20
BYTES_BEING_WRITTEN = 160 * 2**20
"""On top of what `predict_many` holds. A result that needs more than this is written alone."""
LARGE_PIXELS = 2_000_000
BYTES_PER_PIXEL = 12
"""The probabilities, and the photo while it is decoded again for the report."""


class Task(msgspec.Struct):
    """One input file."""

    path: str
    name: str
    settings: str
    kinds: list[str]
    """The files that the user wants."""
    examined_sha256: str | None = None
    """The file's hash when it was examined for reuse. It may have changed since."""
    reused_pages: list[int | None] = []

    def line(self, sha256: str | None, page: int | None = None, pages: int | None = None, **fields: Any) -> Line:
        return Line(
            path=self.path, name=self.name, page=page, pages=pages, sha256=sha256, settings=self.settings, **fields
        )


class Page(NamedTuple):
    """One image of a task."""

    task: Task
    sha256: str
    number: int | None
    total: int | None


def read_input(path: str) -> bytes:
    """The whole file, so that the bytes that are hashed are those that are decoded."""
    size = 0
    with suppress(OSError):  # Reading it will say why.
        size = Path(path).stat().st_size
    if size > CHECK_HEADER_ABOVE:
        with reading(path), Path(path).open("rb") as file:
            name = formats.required_format(file.read(formats.SIGNATURE_BYTES))
            if size > MAX_FILE_BYTES:
                raise InputError(f"it is over the limit of {MAX_FILE_BYTES // 2**30} GiB for a file")
            formats.open_picture(name, file, 0)
    return in_memory(path).content


def analyse(runtime: Runtime, tasks: Iterable[Task], output: Path) -> Iterator[Line]:
    """A line for each page that is not reused. No variable here holds an image while the next is being decoded."""
    pages: deque[Page] = deque()
    unread: deque[Line] = deque()

    def images_of(task: Task) -> Iterator[EncodedImage]:
        try:
            content = read_input(task.path)
        except InputError as error:
            unread.append(task.line(task.examined_sha256, error=str(error)))
            return
        sha256, count = hashlib.sha256(content).hexdigest(), page_count(content)
        for index in range(count):
            page = Page(task, sha256, index + 1, count) if count > 1 else Page(task, sha256, None, None)
            if sha256 != task.examined_sha256 or page.number not in task.reused_pages:
                pages.append(page)
                yield EncodedImage(content, task.path, index if count > 1 else None)

    def finish(pair: tuple[Page, Result | InputError]) -> Line:
        return _line(*pair, runtime, output)

    decode_into_large_blocks()
    results = runtime.predict_many(chain.from_iterable(map(images_of, tasks)), return_errors=True)
    pairs = map(lambda result: (pages.popleft(), result), results)  # noqa: C417
    for line in ordered_map(finish, pairs, runtime.workers, _weight, BYTES_BEING_WRITTEN):
        if (line.width or 0) * (line.height or 0) > LARGE_PIXELS:
            return_freed_memory()
        yield line
        while unread:
            yield unread.popleft()
    yield from unread


def _weight(pair: tuple[Page, Result | InputError]) -> int:
    _, result = pair
    if isinstance(result, InputError):
        return 0
    file_bytes = len(result.source.content) if isinstance(result.source, EncodedImage) else 0
    return result.probability.size * BYTES_PER_PIXEL + file_bytes


def _line(page: Page, result: Result | InputError, runtime: Runtime, output: Path) -> Line:
    line = page.task.line(page.sha256, page.number, page.total, error="")
    if isinstance(result, InputError):
        return line.failed(str(result))
    try:
        outputs = stage(result, page.task.kinds, output)
        figures = result.to_dict()
    except InputError as error:
        return line.failed(f"Can't analyse {line.path}: {error}")
    manifest = runtime.bundle.manifest
    origin = {"bundle": manifest.name, "standin": manifest.standin, "computed_in": runtime.precision}
    fields = msgspec.to_builtins(line) | figures | origin | {"outputs": msgspec.to_builtins(outputs), "error": None}
    return msgspec.convert(fields, Line)
