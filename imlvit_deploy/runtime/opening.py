"""Opening the best back end that works."""

import logging
from contextlib import ExitStack

from imlvit_deploy.backends import select
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.cuda.driver import NoGpuError
from imlvit_deploy.errors import BackendError, InputError, ParityError
from imlvit_deploy.runtime.graphs import LoadedGraphs
from imlvit_deploy.system.environment import MissingExtraError

log = logging.getLogger(__name__)


def open_backend(
    bundle: Bundle,
    backend: str = "auto",
    device: str | int = "auto",
    threads: int | None = None,
    precision: str = "auto",
) -> LoadedGraphs:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads must be a positive integer, not {threads!r}.")
    choices, gpu = select(backend, device)
    failures: dict[str, BackendError | ParityError] = {}
    for choice in choices:
        faults = {name: error for name, error in failures.items() if not isinstance(error, NoGpuError)}
        if faults and not choice.on_gpu and backend != "auto":
            break  # There is a GPU, and the back end that was named can't use it.
        try:
            with ExitStack() as unless_it_works:
                gate = LoadedGraphs(bundle, choice.open(gpu, threads))
                unless_it_works.callback(gate.close)
                gate.prove()
                unless_it_works.pop_all()
        except (BackendError, ParityError) as error:
            failures[choice.name] = error
            continue
        for name, fault in faults.items():
            # An extra that is not installed is no news, unless it leaves a GPU idle.
            gpu_idle = not choice.on_gpu and any(other.on_gpu for other in choices if other.name == name)
            quiet = isinstance(fault, MissingExtraError) and not gpu_idle
            log.log(logging.DEBUG if quiet else logging.WARNING, "Not using %s: %s", name, fault)
        log.info("Using %s on %s", choice.name, gate.backend.hardware)
        return gate
    if missed := [error for error in failures.values() if isinstance(error, ParityError)]:
        raise missed[0]
    causes: dict[str, list[str]] = {}
    for name, failure in failures.items():
        causes.setdefault(str(failure), []).append(name)
    raise BackendError(" ".join(f"Can't use {' or '.join(names)}: {cause}" for cause, names in causes.items()))
