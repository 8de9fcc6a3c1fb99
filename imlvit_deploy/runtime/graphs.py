"""Loading a back end's graphs on first use. None is used on a machine before it has passed the probes there."""

import logging
import statistics
import threading
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from imlvit_deploy.backends.base import Backend, Session, as_backend_error
from imlvit_deploy.bundle import store
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Form, Graph
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.errors import BackendError, ParityError
from imlvit_deploy.model.config import Size
from imlvit_deploy.system.files import digest, write_json

TIMED_RUNS = 15
log = logging.getLogger(__name__)


def probe(session: Session, bundle: Bundle, size: Size, batch: int, every: bool) -> Parity:
    """The worst parity over the probes that fit, or on the largest alone. Each place in a batch is checked."""
    probes = bundle.probes(size)[: None if every else 1]
    figures = []
    for first in range(len(probes)):
        chosen = [probes[(first + place) % len(probes)] for place in range(batch)]
        outputs = session.run([probe.image for probe in chosen])
        figures += [Parity.between(output, probe.probability) for output, probe in zip(outputs, chosen, strict=True)]
    return Parity.worst(figures)


class LoadedGraphs:
    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.bundle, self.backend = bundle, backend
        self.sessions: dict[tuple[Size, int], Session] = {}
        self.records: dict[tuple[Size, int], dict[str, Any]] = {}
        self.batch = bundle.manifest.batch if backend.on_gpu else 1  # A batch gains nothing on a CPU.
        self.precision = backend.precision(bundle)
        self._lock = threading.RLock()

    def run(self, size: Size, batch: int, images: list[Any]) -> list[Any]:
        return self.session(size, batch).run(images)

    def load_all(self) -> None:
        for size, batch in self.shapes():
            self.session(size, batch)

    def shapes(self) -> list[tuple[Size, int]]:
        return [(size, batch) for batch in sorted({1, self.batch}) for size in reversed(self.bundle.sizes)]

    def prove(self) -> None:
        """Show that the back end works here. A CPU's record of having done so is enough; a GPU may be busy or full."""
        if self.backend.on_gpu or not self._recorded(self.bundle.sizes[-1], 1):
            self.session(self.bundle.sizes[-1])

    def session(self, size: Size, batch: int = 1) -> Session:
        if (size, batch) not in self.sessions:
            with self._lock, as_backend_error(f"Loading the {size} graph in {self.backend.name}"):
                if (size, batch) not in self.sessions:
                    self.bundle.check()
                    self.sessions[size, batch] = self._load(size, batch)
        return self.sessions[size, batch]

    def graph(self, size: Size, batch: int, form: Form) -> Graph:
        return self.bundle.graph(size, batch, self.backend.graph_precision(self.bundle), form)

    def _name(self, size: Size, batch: int) -> str:
        backend = self.backend
        key = digest(self.bundle.identity, backend.version, backend.hardware, backend.precision(self.bundle))
        return f"passed-{backend.name}-{size}-b{batch}-{key}"

    def _engine(self, graph: Graph) -> dict[str, str] | None:
        found = self.backend.engine(self.bundle, graph)
        return {"file": found[0].name, "sha256": found[1]} if found else None

    def _recorded(self, size: Size, batch: int) -> dict[str, Any] | None:
        for _, record in store.records(self.bundle, self._name(size, batch)):
            # An engine that was built again is a new engine, and has to pass again.
            if record.get("form") in self.backend.forms and record.get("engine") == self._engine(
                self.graph(size, batch, record["form"])
            ):
                return record
        return None

    def _load(self, size: Size, batch: int) -> Session:
        name = self._name(size, batch)
        with store.exclusively(self.bundle, name) as folder:
            if not (record := self._recorded(size, batch)):
                return self._audition(size, batch, folder / f"{name}.json")
        self.records[size, batch] = record
        return self.backend.load(self.bundle, self.graph(size, batch, record["form"]))

    def _forms(self, size: Size, batch: int) -> list[list[Form]]:
        """Rounds of forms to try. The whole canvas times them all; the other graphs try its choice first."""
        leader = self.records.get((self.bundle.sizes[-1], 1))
        first = [leader["form"]] if leader else []
        return [first, [form for form in self.backend.forms if form not in first]]

    def _audition(self, size: Size, batch: int, record_file: Path) -> Session:
        passed: dict[Form, tuple[Session, Parity]] = {}
        failures: dict[Form, Exception] = {}
        with ExitStack() as losers:
            for forms in self._forms(size, batch):
                for form in forms:
                    try:
                        passed[form] = self._try(self.graph(size, batch, form))
                    except (ParityError, BackendError) as error:
                        failures[form] = error
                    else:
                        losers.callback(self._dismiss, passed, size, batch, form)
                if passed:
                    break
            if not passed:
                raise min(failures.values(), key=lambda error: not isinstance(error, ParityError))
            seconds = {
                form: statistics.median(session.time_compute() for _ in range(TIMED_RUNS))
                for form, (session, _) in passed.items()
                if len(passed) > 1
            }
            best = min(passed, key=lambda form: seconds.get(form, 0))
            record = {
                "backend": self.backend.name,
                "version": self.backend.version,
                "device": self.backend.hardware,
                "bundle": self.bundle.identity,
                "form": best,
                "engine": self._engine(self.graph(size, batch, best)),
                "parity": asdict(passed[best][1]),
                "seconds": seconds,
                "rejected": {form: str(error) for form, error in failures.items()},
            }
            write_json(record_file, record)
            self.records[size, batch] = record
            return passed.pop(best)[0]

    def _try(self, graph: Graph) -> tuple[Session, Parity]:
        what = f"The {graph.size} {graph.form} graph in {self.backend.name}"
        with ExitStack() as unless_it_passes, as_backend_error(what):
            session = self.backend.load(self.bundle, graph)
            unless_it_passes.callback(self._discard, session, graph)
            log.info("Checking the %s graph in %s", graph.size, self.backend.name)
            parity = probe(session, self.bundle, graph.size, graph.batch, every=self.backend.on_gpu)
            parity.enforce(self.bundle.manifest.precision, what)
            unless_it_passes.pop_all()
        return session, parity

    def _dismiss(self, passed: dict[Form, tuple[Session, Parity]], size: Size, batch: int, form: Form) -> None:
        if form in passed:
            self._discard(passed[form][0], self.graph(size, batch, form))

    def _discard(self, session: Session, graph: Graph) -> None:
        session.close()
        found = self.backend.engine(self.bundle, graph)
        if found and found[0].parent == store.writable_folder(self.bundle):
            found[0].unlink()
            found[0].with_suffix(".json").unlink()

    def revoke(self, size: Size, batch: int) -> None:
        """Forget that a graph has passed, so that it has to pass again."""
        for path, _ in store.records(self.bundle, self._name(size, batch)):
            if path.parent == store.writable_folder(self.bundle):
                path.unlink()

    def close(self) -> None:
        while self.sessions:
            self.sessions.popitem()[1].close()
        self.backend.close()
