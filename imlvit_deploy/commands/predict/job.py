"""Running the job: deciding what is left to do, recording what gets done, and writing the report."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from imlvit_deploy.bundle.folder import Bundle, find_bundle
from imlvit_deploy.commands.predict import REPORT, STATE
from imlvit_deploy.commands.predict.analysis import Task, analyse
from imlvit_deploy.commands.predict.cluster import Cluster
from imlvit_deploy.commands.predict.discover import Found, discover, real
from imlvit_deploy.commands.predict.folder import OutputFolder, claim, hash_if_readable
from imlvit_deploy.commands.predict.lines import SUFFIXES, Line, page_name
from imlvit_deploy.commands.predict.report import is_report, write_report
from imlvit_deploy.commands.predict.request import Request, Status, Summary
from imlvit_deploy.errors import InputError
from imlvit_deploy.runtime.runtime import Runtime
from imlvit_deploy.system.threads import ordered_map

HASHING_THREADS = 2


class Analyser(NamedTuple):
    bundle: Bundle
    computes_in: str | None
    """None on Ray, where each worker finds that out for itself."""
    analyse: Callable[[Iterable[Task], Path], Iterable[Line]]


def find_inputs(paths: Sequence[Path], output: Path) -> Found:
    """The images to run on, once it is clear that writing to `output` can't harm or hide any of them."""
    place = real(output)
    if os.path.lexists(place) and not place.is_dir():
        raise InputError(f"--output must be a folder, and {output} is not one.")
    holds_users_files = place.is_dir() and not (place / STATE).is_dir() and any(place.iterdir())
    for folder in map(real, filter(os.path.isdir, paths)):
        if place == folder:
            raise InputError(f"The output folder can't be an input too. Try --output {output / 'masks'}.")
        if place.is_relative_to(folder) and holds_users_files:
            raise InputError(
                f"{output} is inside {folder} and has files that would be left out. Choose an empty --output."
            )
    if os.path.lexists(place / REPORT) and not is_report(place / REPORT):
        raise InputError(f"{output / REPORT} is not this tool's. Move it, or choose another --output.")
    found = discover(paths, output)
    if not found.images:
        raise InputError(f"There are no images in {', '.join(map(str, paths))}.")
    return found


def run_job(
    found: Found, request: Request, on_image: Callable[[], object], on_error: Callable[[str], object]
) -> Summary:
    """`on_image` is called once for each of `found.images`, and `on_error` with the message of each failure."""
    inputs = found.images.keys() | found.others.keys()
    with _open_analyser(request) as analyser, claim(real(request.output), inputs) as folder:
        job = Job(found, request, analyser, folder, on_image, on_error)
        job.run()
        write_report(folder.path, folder.ledger, job.summary)
    return job.summary


@contextmanager
def _open_analyser(request: Request) -> Iterator[Analyser]:
    bundle = find_bundle(request.bundle)
    if request.ray:
        with Cluster(request.ray, bundle, request.runtime_options) as cluster:
            yield Analyser(cluster.bundle, None, cluster.analyse)
    else:
        with Runtime(bundle, **request.runtime_options) as runtime:
            yield Analyser(runtime.bundle, runtime.precision, partial(analyse, runtime))


class Job:
    def __init__(
        self,
        found: Found,
        request: Request,
        analyser: Analyser,
        folder: OutputFolder,
        on_image: Callable[[], object],
        on_error: Callable[[str], object],
    ) -> None:
        self.found, self.request, self.analyser, self.folder = found, request, analyser, folder
        self.on_image, self.on_error = on_image, on_error
        self.settings = request.settings(analyser.bundle)
        self.summary = Summary(request, analyser.bundle)
        # A file that once had a result may only seem not to be an image, because it can't be read just now.
        doubtful = {path: name for path, name in found.others.items() if self._has_result(path)}
        self.images = found.images | doubtful
        self.waiting = set(found.images)

    def run(self) -> None:
        for path in self.found.listed:  # Each may have failed to list before.
            for line in self.folder.ledger.of_path(path):
                if not line.is_result:
                    self.folder.ledger.forget(line.name)
        for line in self.analyser.analyse(self._tasks(), self.folder.path):
            self._record(line)
        for path, name in self.found.others.items():
            if path not in self.images:
                self._pass_over(path, name)

    def _has_result(self, path: str) -> bool:
        return any(line.is_result for line in self.folder.ledger.of_path(path))

    def _tasks(self) -> Iterator[Task]:
        """What is left to analyse. Whatever can be reused is settled on the way."""
        is_new_folder = not self.folder.ledger.briefs
        hashes = ordered_map(
            lambda path: None if is_new_folder else hash_if_readable(Path(path)), self.images, HASHING_THREADS
        )
        for (path, wanted), sha256 in zip(self.images.items(), hashes, strict=True):
            task = Task(path, self.folder.names.of(path, None, wanted), self.settings, sorted(self.request.kinds))
            if cause := self.found.unlisted.get(path):
                self._record(task.line(None, error=f"Can't list {path}: {cause}."))
            elif sha256 is None:
                yield task
            elif remainder := self._reuse(task, sha256):
                yield remainder

    def _reuse(self, task: Task, sha256: str) -> Task | None:
        """Reuse what is known about these bytes, and return what remains of the task."""
        count = self.folder.ledger.pages_of(sha256)
        pages: Sequence[int | None] = range(1, count + 1) if count else [None]
        kinds, reused = set(task.kinds), []
        for page in pages:
            old = None
            with suppress(OSError):  # It comes up again when the new result is written.
                old = self.folder.earlier_line(self._named(task.line(sha256, page, count, error="")))
            if old and self._is_reusable(old):
                self.folder.reuse(old, task.path)
                self._count(task.path, old.name, "reused")
                self.summary.unscored += old.score is None
                reused.append(page)
            elif old:  # Every file that the image had is made again, so that none is left from another result.
                kinds |= old.outputs.keys() & SUFFIXES.keys()
        if len(reused) == len(pages):
            return None
        return replace(task, kinds=sorted(kinds), examined_sha256=sha256, reused_pages=reused)

    def _is_reusable(self, old: Line) -> bool:
        precisions = {old.computed_in, self.analyser.computes_in} - {None}
        return (
            old.is_result
            and old.settings == self.settings
            and len(precisions) <= 1
            and not (self.request.rescore and old.score is None)
            and self.request.kinds <= old.outputs.keys()
            and all(map(self.folder.is_intact, old.outputs.values()))
        )

    def _named(self, line: Line) -> Line:
        """A line comes with its file's name. A page needs one of its own."""
        return replace(line, name=self.folder.names.of(line.path, line.page, page_name(line.name, line.page)))

    def _record(self, line: Line) -> None:
        errors = set()
        for name in self.folder.add(self._named(line)):
            recorded = self.folder.ledger.briefs[name]
            error = recorded.error or recorded.last_error
            self._count(line.path, name, "failed" if error else "done")
            errors.add(error)
        for error in filter(None, errors):
            self.on_error(error)

    def _pass_over(self, path: str, wanted: str) -> None:
        task = Task(path, self.folder.names.of(path, None, wanted), self.settings, [])
        line = task.line(None, error=f"Passed over {path}: it is not an image in a supported format.", passed_over=True)
        with suppress(OSError):
            line.size = Path(path).stat().st_size
        for name in self.folder.add(line):
            self._count(path, name, "passed over")

    def _count(self, path: str, name: str, status: Status) -> None:
        self.summary.statuses[name] = status
        if path in self.waiting:
            self.waiting.remove(path)
            self.on_image()
