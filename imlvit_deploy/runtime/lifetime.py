"""When a back end may be used: in the process that opened it, and until it is closed."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from imlvit_deploy.backends.base import as_backend_error
from imlvit_deploy.errors import BackendError
from imlvit_deploy.model.config import Size
from imlvit_deploy.runtime.graphs import LoadedGraphs


class Lifetime:
    """Counts the calls in progress, and frees the graphs at `close`, or when nothing refers to it any more."""

    def __init__(self, graphs: LoadedGraphs) -> None:
        self.graphs = graphs
        self.runners = ThreadPoolExecutor(graphs.backend.runs_in_flight, thread_name_prefix="imlvit-runner")
        """The threads that run graphs for `predict_many`. They start when first needed and last until `close`,
        because ONNX Runtime keeps cuDNN's plans for each thread, and a new thread has to make them again."""
        self._pid = os.getpid()
        self._calls = 0
        self._closed = False
        self._idle = threading.Condition()
        self._finalizer = weakref.finalize(self, _release, graphs, self._pid)

    def check(self) -> None:
        if os.getpid() != self._pid:  # Before any lock: a fork may have copied one that is held.
            raise BackendError("This Runtime was made before a fork. Make a new one in each process.")
        if self._closed:
            raise BackendError("This Runtime is closed.")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.check()
        with self._idle:
            self.check()
            self._calls += 1
        try:
            with as_backend_error(self.graphs.backend.name):
                yield
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def run(self, size: Size, batch: int, pieces: list) -> list[np.ndarray]:
        with self.in_use():
            return self.graphs.run(size, batch, pieces)

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._idle:
                self._closed = True
                self._idle.wait_for(lambda: not self._calls)
            self.runners.shutdown()
        self._finalizer()


def _release(graphs: LoadedGraphs, pid: int) -> None:
    if os.getpid() == pid:
        graphs.close()
    else:  # In a forked child the back end's destructors would wait for threads that are not there.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(graphs))
