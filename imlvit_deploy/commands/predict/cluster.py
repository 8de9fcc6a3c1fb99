"""The job on Ray Data: one Runtime in each worker, running the same `analyse` as a single process does."""

import logging
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from imlvit_deploy.backends import select
from imlvit_deploy.backends.base import as_backend_error
from imlvit_deploy.commands.predict import STAGING
from imlvit_deploy.commands.predict.analysis import Task, analyse
from imlvit_deploy.commands.predict.lines import Line, from_json, to_json
from imlvit_deploy.commands.predict.watchdog import ending_new_descendants
from imlvit_deploy.errors import BackendError, BundleError, ImlVitError, InputError
from imlvit_deploy.runtime.options import check_large, open_bundle
from imlvit_deploy.runtime.runtime import Runtime
from imlvit_deploy.system.environment import cores, require, temporary_environment
from imlvit_deploy.system.files import digest

LOOPBACK = "127.0.0.1"
CPU_WORKER_THREADS = 4
CPU_CHUNK, GPU_CHUNK = 4, 64  # Images for each Ray task: what a killed worker has to do again.
MAX_DEATHS = 3
log = logging.getLogger(__name__)


class ChunkAnalyser:
    """Ray makes one in each worker. It answers with lines as JSON, or with a fault that stops the job."""

    def __init__(self, bundle: Path, identity: str, output: Path, options: dict[str, Any]) -> None:
        self.bundle, self.identity, self.output, self.options = bundle, identity, output, options
        self.runtime: Runtime | None = None

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[str]]:
        tasks = [from_json(item, Task) for item in batch["item"]]
        try:  # Ray would bury the message in its own tracebacks, and restart a worker whose constructor raises.
            lines = [to_json(line) for line in self._lines(tasks)]
        except (ImlVitError, OSError) as error:
            return {"line": [""], "fault": [to_json(str(error))]}
        return {"line": lines, "fault": [""] * len(lines)}

    def _lines(self, tasks: list[Task]) -> Iterable[Line]:
        if not (self.output / STAGING).exists():
            raise InputError(f"{self.output} is not on this machine. Every node needs it, in shared storage.")
        # Ray gives a dead worker's chunk to another for ever, even if it is an image that kills them.
        with (self.output / STAGING / f"{digest([task.path for task in tasks])}.attempts").open("ab") as tally:
            deaths = tally.tell()
            tally.write(b".")
        if deaths >= MAX_DEATHS:
            cause = (
                f"{deaths} workers died on it or on one of its {len(tasks) - 1} neighbours, perhaps for lack of memory"
            )
            return [task.line(None, error=f"Can't analyse {task.path}: {cause}.") for task in tasks]
        self.runtime = self.runtime or self._open()
        return analyse(self.runtime, tasks, self.output)

    def _open(self) -> Runtime:
        runtime = Runtime(self.bundle, **self.options)
        if runtime.bundle.identity != self.identity:
            raise BundleError(f"{self.bundle} is a different bundle on this machine.")
        return runtime


@contextmanager
def _without_api_server() -> Iterator[None]:
    """Even with statistics and the dashboard off, Ray's API server asks the cloud metadata services where it is.

    Ray has no switch for that, and Ray Data does not need the server. The name is private, and was checked in Ray 2.61.
    """
    from ray._private.node import Node

    start = Node.start_api_server  # In a Ray without it, this raises before anything has started.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Node.start_api_server = start  # type: ignore[method-assign]


class Cluster:
    """`address` is a cluster's, or "local" for a Ray of our own. `options` are the Runtime's."""

    def __init__(self, address: str, bundle: Path, options: dict[str, Any]) -> None:
        require("ray", "--ray")
        self.bundle = open_bundle(bundle, options["allow_standin"])
        check_large(self.bundle, options["large"])
        self.choices, gpu = select(options["backend"], options["device"])
        if gpu is not None:
            raise InputError("Ray gives each worker its own GPU. Use --device cuda, without an index.")
        self.address, self.options = address, options
        self.stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack, as_backend_error(f"Connecting to Ray at {self.address}"):
            stack.enter_context(temporary_environment(RAY_USAGE_STATS_ENABLED="0", RAY_BACKEND_LOG_LEVEL="fatal"))
            local = self.address == "local"
            if local:
                # The first is what keeps Ray on loopback, despite its name. The token keeps other local users out.
                token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
                stack.enter_context(temporary_environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", **token))
            import ray

            if local:
                stack.enter_context(ending_new_descendants())
            stack.callback(ray.shutdown)
            quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            if local:
                with _without_api_server():
                    ray.init(
                        "local",
                        num_cpus=cores(),
                        resources={"TPU": 0},
                        include_dashboard=False,
                        _node_ip_address=LOOPBACK,
                        **quiet,
                    )
            else:
                ray.init(self.address, **quiet)
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def _layout(self) -> tuple[int, dict[str, Any], dict[str, Any]]:
        """How many workers there can be, what each reserves, and its Runtime's options."""
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        if gpus and self.choices[0].on_gpu:
            return gpus, {"num_gpus": 1, "num_cpus": 0}, self.options | {"device": "cuda"}
        if all(choice.on_gpu for choice in self.choices):
            raise BackendError("This Ray cluster has no GPU.")
        cpus = [int(node.get("CPU", 0)) for node in nodes]
        if not (threads := min(self.options["threads"] or CPU_WORKER_THREADS, max(cpus))):
            raise BackendError("This Ray cluster has no CPU to run on.")
        options = self.options | {"threads": threads, "device": "cpu"}
        return sum(count // threads for count in cpus), {"num_cpus": threads}, options

    def analyse(self, tasks: Iterable[Task], output: Path) -> Iterator[Line]:
        items = [to_json(task) for task in tasks]
        if not items:
            return
        with as_backend_error("The Ray job"):
            import ray.data

            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            workers, reserved, options = self._layout()
            chunk = min(GPU_CHUNK if "num_gpus" in reserved else CPU_CHUNK, -(-len(items) // workers))
            chunks = -(-len(items) // chunk)
            log.info("Running on %d Ray workers", min(workers, chunks))
            answers = ray.data.from_items(items, override_num_blocks=chunks).map_batches(
                ChunkAnalyser,
                batch_size=None,
                fn_constructor_args=(self.bundle.path, self.bundle.identity, output, options),
                compute=ray.data.ActorPoolStrategy(size=min(workers, chunks)),
                **reserved,
            )
            for batch in answers.iter_batches(batch_size=None, prefetch_batches=0):
                for line, fault in zip(batch["line"], batch["fault"], strict=True):
                    if fault:
                        raise BackendError(f"A Ray worker stopped: {from_json(fault, str)}")
                    yield from_json(line, Line)
