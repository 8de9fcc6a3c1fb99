"""The job on Ray Data: one Runtime in each worker, running the same `process` as a single process does."""

import json
import logging
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import numpy as np

from imlvit_deploy.backends import select
from imlvit_deploy.backends.base import as_backend_error
from imlvit_deploy.commands.predict import RESULTS, STATE
from imlvit_deploy.commands.predict.outputs import Record, Task, process
from imlvit_deploy.errors import BackendError, BundleError, ImlVitError, InputError
from imlvit_deploy.runtime.runtime import Runtime, check_large, open_bundle
from imlvit_deploy.system.environment import cores, require, temporary_environment
from imlvit_deploy.system.files import digest, remove_partials

LOOPBACK = "127.0.0.1"
CPU_WORKER_THREADS = 4
CPU_CHUNK, GPU_CHUNK = 4, 64  # Images for each Ray task: what a killed worker has to do again.
MAX_DEATHS = 3
ATTEMPTS = f"{STATE}/attempts"
log = logging.getLogger(__name__)


class Worker:
    def __init__(self, bundle: Path, identity: str, output: Path, options: dict[str, Any]) -> None:
        self.bundle, self.identity, self.output, self.options = bundle, identity, output, options
        self.runtime: Runtime | None = None

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[str]]:
        try:  # Ray would bury the message in its own tracebacks, and restart a worker whose constructor raises.
            return {"record": list(map(json.dumps, self._records([Task(*json.loads(item)) for item in batch["item"]])))}
        except (ImlVitError, OSError) as error:
            return {"record": [json.dumps({"fatal": str(error)})]}

    def _records(self, tasks: list[Task]) -> Iterable[Record]:
        if not (self.output / RESULTS).exists():
            raise InputError(f"{self.output} is not on this machine. Every node needs it, in shared storage.")
        # Ray gives a dead worker's chunk to another for ever, even if it is an image that kills them.
        with (self.output / ATTEMPTS / digest(tasks)).open("ab") as tally:
            deaths = tally.tell()
            tally.write(b".")
        if deaths >= MAX_DEATHS:
            cause = (
                f"{deaths} workers died on it or on one of its {len(tasks) - 1} neighbours, perhaps for lack of memory"
            )
            return [task.record(error=f"Can't analyse {task.path}: {cause}.") for task in tasks]
        self.runtime = self.runtime or self._open()
        return process(self.runtime, tasks, self.output)

    def _open(self) -> Runtime:
        runtime = Runtime(self.bundle, **self.options)
        if runtime.bundle.identity != self.identity:
            raise BundleError(f"{self.bundle} is a different bundle on this machine.")
        return runtime


class Cluster:
    """`address` is a cluster's, or "local" for a Ray of our own. `options` are the Runtime's."""

    def __init__(self, address: str, bundle: Path, backend: str, options: dict[str, Any]) -> None:
        require("ray", "--ray")
        self.bundle = open_bundle(bundle, options["allow_standin"])
        check_large(self.bundle, options["large"])
        self.choices, gpu = select(backend, options["device"])
        if gpu is not None:
            raise InputError("Ray gives each worker its own GPU. Use --device cuda, without an index.")
        self.address = address
        self.options: dict[str, Any] = options | {"backend": backend}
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

            stack.callback(ray.shutdown)
            quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            if local:
                # Even with statistics and the dashboard off, the API server asks the cloud metadata services where
                # it is. Ray has no switch for that, and Ray Data does not need the server.
                with patch("ray._private.node.Node.start_api_server"):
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

    def process(self, tasks: Iterable[Task], output: Path) -> Iterator[Record]:
        items = [json.dumps(task) for task in tasks]
        if not items:
            return
        shutil.rmtree(output / ATTEMPTS, ignore_errors=True)
        (output / ATTEMPTS).mkdir()
        with as_backend_error("The Ray job"):
            import ray.data

            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            workers, reserved, options = self._layout()
            chunk = min(GPU_CHUNK if "num_gpus" in reserved else CPU_CHUNK, -(-len(items) // workers))
            chunks = -(-len(items) // chunk)
            log.info("Running on %d Ray workers", min(workers, chunks))
            records = ray.data.from_items(items, override_num_blocks=chunks).map_batches(
                Worker,
                batch_size=None,
                fn_constructor_args=(self.bundle.path, self.bundle.identity, output, options),
                compute=ray.data.ActorPoolStrategy(size=min(workers, chunks)),
                **reserved,
            )
            for batch in records.iter_batches(batch_size=None, prefetch_batches=0):
                for record in map(json.loads, batch["record"]):
                    if "fatal" in record:
                        raise BackendError(f"A Ray worker stopped: {record['fatal']}")
                    yield record
        shutil.rmtree(output / ATTEMPTS)
        remove_partials(output)  # A killed worker may have left one.
