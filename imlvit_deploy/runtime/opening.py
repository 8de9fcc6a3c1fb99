"""Opening the best back end that works. One that is absent is passed over; one that is broken is never hidden."""

import logging
import warnings
from contextlib import ExitStack

from imlvit_deploy.backends import Choice, select
from imlvit_deploy.backends.base import Options
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.cuda.driver import NoGpuError, UnsuitedError
from imlvit_deploy.errors import BackendError, InputError, ParityError
from imlvit_deploy.runtime.gate import Effort, Gate
from imlvit_deploy.runtime.graphs import LoadedGraphs
from imlvit_deploy.system.environment import MissingExtraError

Failures = dict[Choice, BackendError | ParityError]
log = logging.getLogger(__name__)


def is_absence(error: Exception) -> bool:
    """Whether the error says that a back end is not there to be used, rather than that it is there and broken."""
    return isinstance(error, NoGpuError | MissingExtraError | UnsuitedError)


def wanted_precision(bundle: Bundle, precision: str) -> str:
    if precision not in ("auto", "fp32"):
        raise InputError(f"precision must be 'auto' or 'fp32', not {precision!r}.")
    return bundle.manifest.precision if precision == "auto" else precision


def open_choice(
    bundle: Bundle, choice: Choice, options: Options, precision: str = "auto", effort: Effort = "start"
) -> LoadedGraphs:
    wanted = wanted_precision(bundle, precision)
    with ExitStack() as on_failure:
        backend = choice.open(options)
        on_failure.callback(backend.close)
        graphs = LoadedGraphs(Gate(bundle, backend, wanted, effort))
        graphs.start()
        on_failure.pop_all()
    return graphs


def open_backend(
    bundle: Bundle,
    backend: str = "auto",
    device: str | int = "auto",
    threads: int | None = None,
    precision: str = "auto",
    effort: Effort = "start",
) -> LoadedGraphs:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads must be a positive integer, not {threads!r}.")
    choices, gpu = select(backend, device)
    failures: Failures = {}
    for choice in choices:
        if not choice.on_gpu and any(other.on_gpu and not is_absence(error) for other, error in failures.items()):
            break  # A CPU is hundreds of times slower, so it never stands in for a broken GPU unasked.
        try:
            graphs = open_choice(bundle, choice, Options(gpu, threads), precision, effort)
        except (BackendError, ParityError) as error:
            failures[choice] = error
            continue
        with ExitStack() as on_failure:  # The host program may have turned warnings into errors.
            on_failure.callback(graphs.close)
            warn_of(failures, choice)
            on_failure.pop_all()
        log.info("Using %s on %s, in %s", choice.name, graphs.backend.hardware, graphs.precision)
        return graphs
    raise none_works(failures)


def warn_of(failures: Failures, used: Choice) -> None:
    for choice, error in failures.items():
        if not is_absence(error):
            warnings.warn(f"Using {used.name}, as {choice.name} is broken: {error}", RuntimeWarning, stacklevel=4)
    idle = {choice: error for choice, error in failures.items() if choice.on_gpu and not isinstance(error, NoGpuError)}
    if idle and not used.on_gpu:
        message = f'The GPU is idle, and the CPU is used; device="cpu" asks for that. {_causes(idle)}'
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def none_works(failures: Failures) -> BackendError | ParityError:
    """One error for all that was tried. It is an absence only if each of theirs is."""
    broken = {choice: error for choice, error in failures.items() if not is_absence(error)}
    if not broken:
        kinds = {type(error) for error in failures.values()}
        return (kinds.pop() if len(kinds) == 1 else UnsuitedError)(_causes(failures))
    way_out = ' To run on the CPU, pass device="cpu" (--device cpu).' if any(choice.on_gpu for choice in broken) else ""
    missed = any(isinstance(error, ParityError) for error in broken.values())
    return (ParityError if missed else BackendError)(_causes(broken) + way_out)


def _causes(failures: Failures) -> str:
    names: dict[str, list[str]] = {}
    for choice, error in failures.items():
        names.setdefault(str(error), []).append(choice.name)
    return " ".join(f"Can't use {' or '.join(those)}: {cause}" for cause, those in names.items())
