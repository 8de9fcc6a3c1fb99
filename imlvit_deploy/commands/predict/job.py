"""Running the job: deciding what is left to do, recording what gets done, and writing the report."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.commands.predict import REPORT, RESULTS, STATE
from imlvit_deploy.commands.predict.discover import Found, discover
from imlvit_deploy.commands.predict.ledger import Ledger
from imlvit_deploy.commands.predict.naming import assign_names
from imlvit_deploy.commands.predict.outputs import SUFFIXES, Record, Task, output_file
from imlvit_deploy.commands.predict.report import write_report
from imlvit_deploy.errors import InputError
from imlvit_deploy.system.files import digest, remove_partials, sha256
from imlvit_deploy.system.threads import ordered_map

Processor = Callable[[Iterable[Task], Path], Iterable[Record]]


@dataclass
class Summary:
    done: int = 0
    reused: int = 0
    failed: int = 0


def find_inputs(paths: Sequence[Path], output: Path) -> Found:
    """The images to run on, once it is clear that writing to `output` can't harm or hide any of them."""
    real = output.resolve()
    ours = (real / STATE).is_dir()
    if real.exists() and not real.is_dir():
        raise InputError(f"--output must be a folder, and {output} is a file.")
    for folder in (path.resolve() for path in paths if path.is_dir()):
        if real == folder:
            raise InputError(f"The output folder can't be an input too. Try --output {output / 'masks'}.")
        if real.is_relative_to(folder) and not ours and real.exists() and any(real.iterdir()):
            raise InputError(
                f"{output} is inside {folder} and has files that would be left out. Choose an empty --output."
            )
    if (real / REPORT).exists() and not ours and not (real / RESULTS).exists():
        raise InputError(f"{output / REPORT} is not this tool's. Move it, or choose another --output.")
    found = discover(paths, output)
    if not found.images:
        raise InputError(f"There are no images in {', '.join(map(str, paths))}.")
    return found


def run_job(
    found: Found,
    output: Path,
    bundle: Bundle,
    processor: Processor,
    options: Sequence[str],
    kinds: Sequence[str] = ("mask",),
    on_record: Callable[[Record], object] = lambda record: None,
) -> Summary:
    """`options` are whatever else changes a result; `kinds` are the files wanted for each image."""
    output = output.resolve()
    settings = digest(bundle.identity, options)
    summary = Summary()
    with _claimed(output), closing(Ledger(output / RESULTS)) as ledger:

        def examine(item: tuple[str, str, Record | None]) -> Task | Record:
            path, name, old = item
            task = Task(path, name, _hash(Path(path)), settings, list(kinds))
            if not old or "error" in old:
                return task
            same = (old["sha256"], old["settings"]) == (task.sha256, settings) and {*kinds} <= old["outputs"].keys()
            if same and all(_intact(output, old, kind) for kind in old["outputs"]):
                return old | {"path": path}
            # Every file that the image had is made again, so that none is left over from another result.
            return task._replace(kinds=[kind for kind in SUFFIXES if kind in kinds or kind in old["outputs"]])

        def tasks() -> Iterator[Task]:
            earlier = {entry.path: name for name, entry in ledger.entries.items()}
            named = ((path, name, ledger.get(name)) for path, name in assign_names(found.images, earlier, output))
            for item in ordered_map(examine, named, 2):
                if isinstance(item, Task):
                    yield item
                    continue
                if ledger.entries[item["name"]].path != item["path"]:
                    ledger.add(item)
                summary.reused += 1
                on_record(item)

        for record in processor(tasks(), output):
            if "error" in record:
                summary.failed += 1
                _remove_outdated(output, ledger.get(record["name"]), record)
            else:
                summary.done += 1
            ledger.add(record)
            on_record(record)
        write_report(output, ledger, bundle, settings)
    return summary


@contextmanager
def _claimed(output: Path) -> Iterator[None]:
    (output / STATE).mkdir(parents=True, exist_ok=True)
    running = output / STATE / "running"
    try:
        with FileLock(output / STATE / "lock", timeout=0):
            if running.exists():  # The last run was killed, perhaps in the middle of a file.
                remove_partials(output)
            running.touch()
            yield
            running.unlink()
    except Timeout:
        raise InputError(f"Another run is writing to {output}.") from None


def _hash(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file():
            return sha256(path)
    return None


def _intact(output: Path, record: Record, kind: str) -> bool:
    return _hash(output / output_file(record["name"], kind)) == record["outputs"][kind]["sha256"]


def _remove_outdated(output: Path, old: Record | None, new: Record) -> None:
    """A file that has been replaced by a bad one must not keep the mask of the one before."""
    if old and new["sha256"] not in (None, old["sha256"]):
        for kind in old.get("outputs", ()):
            if _intact(output, old, kind):
                (output / output_file(old["name"], kind)).unlink()
