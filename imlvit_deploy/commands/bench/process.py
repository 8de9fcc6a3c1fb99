"""A runner in a fresh process."""

import multiprocessing
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import Any

from imlvit_deploy.backends.base import as_backend_error
from imlvit_deploy.commands.bench.runners import Images, Runner
from imlvit_deploy.cuda.driver import Cuda
from imlvit_deploy.errors import BackendError

_runner: Runner | None = None


def _exit_with_the_parent() -> None:
    """However the parent ends, even by a signal that it can't handle."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _start(factory: Callable[[], Runner], images: Images) -> dict[str, Any]:
    global _runner
    start = time.perf_counter()
    _runner = factory()
    _runner.load(images)
    facts = {"precision": _runner.precision, "device": _runner.device, "hardware": _runner.hardware}
    return {"load_seconds": time.perf_counter() - start, **facts}


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_runner, method)(*arguments)


def peak_memory() -> int | None:
    """This process's peak resident bytes. Linux only: `getrusage` would count the parent's peak too."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    return None


def free_gpu_memory(gpu: int | None) -> int:
    cuda = Cuda(gpu)
    with cuda.current():
        return cuda.call("cuMemGetInfo")[0]


class RunnerProcess:
    def __init__(self, name: str) -> None:
        self.name = name
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_the_parent)

    def start(self, factory: Callable[[], Runner], images: Images) -> dict[str, Any]:
        return self.run(_start, factory, images)

    def call(self, method: str, *arguments: Any) -> Any:
        return self.run(_call, method, *arguments)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with as_backend_error(self.name):
            try:
                return self.pool.submit(function, *arguments).result()
            except BrokenProcessPool:
                raise BackendError(f"The process of {self.name} died, perhaps for lack of memory.") from None

    def close(self) -> None:
        self.pool.shutdown()
