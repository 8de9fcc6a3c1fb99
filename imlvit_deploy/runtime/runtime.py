"""The runtime class."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Literal, Self, overload

import numpy as np

from imlvit_deploy.backends.base import as_backend_error
from imlvit_deploy.bundle.folder import STANDIN_NOTICE, Bundle
from imlvit_deploy.cuda.arrays import LEGACY_STREAM, DeviceArray, device_array, from_pointer, stream_handle
from imlvit_deploy.errors import BackendError, BundleError, InputError
from imlvit_deploy.images.arrays import check_choice, check_image, check_size, host_image
from imlvit_deploy.images.fit import choose_fit
from imlvit_deploy.model.config import Channels, Large, Size
from imlvit_deploy.runtime.graphs import LoadedGraphs
from imlvit_deploy.runtime.opening import open_backend
from imlvit_deploy.runtime.pipeline import Item, Job, Result, is_path, run_jobs, windows
from imlvit_deploy.system.environment import cores
from imlvit_deploy.system.threads import ordered_map

__all__ = ["Result", "Runtime"]

MAX_WORKERS = 8
BATCHES_IN_A_WINDOW = 3


def open_bundle(path: str | os.PathLike[str], allow_standin: bool) -> Bundle:
    bundle = Bundle(path)
    if bundle.manifest.standin and not allow_standin:
        raise BundleError(
            f"{path} has {STANDIN_NOTICE} Export a trained model with --checkpoint, "
            "or pass --allow-standin (allow_standin=True) to run it all the same."
        )
    return bundle


def check_large(bundle: Bundle, large: Large) -> None:
    check_choice("large", large, Large)
    if large == "tile" and bundle.manifest.feed == "stretch":
        raise InputError("This model was trained on whole images stretched to its canvas, so it can't run on tiles.")


def as_image(source: Any, channels: Channels, stream: int = LEGACY_STREAM) -> np.ndarray | DeviceArray:
    image = device_array(source, stream)
    if image is None:
        return host_image(source, channels)
    check_image(image)
    image.bgr = channels == "bgr"
    return image


def _release(gate: LoadedGraphs, pid: int) -> None:
    if os.getpid() == pid:
        gate.close()
    else:  # In a forked child the back end's destructors would wait for threads that are not there.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(gate))


class Runtime:
    """Runs a bundle. One instance serves any number of threads, in the process that made it.

    `backend` is "auto", "tensorrt", "tensorrt-rtx", "torch", "onnxruntime" or "openvino". `device` is "auto", "cpu",
    "cuda", "cuda:N" or N. `threads` limits a CPU back end. `large` says what happens to an image beyond the canvas.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        backend: str = "auto",
        *,
        device: str | int = "auto",
        threads: int | None = None,
        large: Large = "shrink",
        allow_standin: bool = False,
    ) -> None:
        self.bundle = open_bundle(bundle, allow_standin)
        check_large(self.bundle, large)
        self.large = large
        self.graphs = open_backend(self.bundle, backend, device, threads)
        self.backend: str = self.graphs.backend.name
        self.precision: str = self.graphs.precision
        self.device: str = self.graphs.backend.device
        self.workers = min(threads or cores(), MAX_WORKERS)
        self._pid = os.getpid()
        self._calls, self._closed, self._idle = 0, False, threading.Condition()
        self._finalizer = weakref.finalize(self, _release, self.graphs, self._pid)

    def predict(self, image: Any, *, channels: Channels = "rgb") -> Result:
        """The result for a file, or for a (height, width, 3) uint8 array in host or GPU memory."""
        check_choice("channels", channels, Channels)
        return self._predict(self._accept(image, channels))

    @overload
    def predict_many(
        self, images: Iterable[Any], *, channels: Channels = ..., return_errors: Literal[False] = ...
    ) -> Iterator[Result]: ...

    @overload
    def predict_many(
        self, images: Iterable[Any], *, channels: Channels = ..., return_errors: Literal[True]
    ) -> Iterator[Result | InputError]: ...

    def predict_many(
        self, images: Iterable[Any], *, channels: Channels = "rgb", return_errors: bool = False
    ) -> Iterator[Result | InputError]:
        """Results in order, reading a bounded way ahead to overlap decoding, copying and computing.

        A bad image raises at its turn or, with `return_errors`, is answered by its InputError while the rest go on.
        """
        self._check_usable()
        check_choice("channels", channels, Channels)
        if is_path(images) or not isinstance(images, Iterable):
            raise InputError("predict_many takes an iterable of images. For one image, call predict.")
        return self._stream(images, channels, return_errors)

    def predict_into(self, image: Any, output: Any, *, stream: Any = None, channels: Channels = "rgb") -> None:
        """Queue a GPU image's probabilities into a (height, width) float32 GPU array, and return without waiting."""
        check_choice("channels", channels, Channels)
        handle = stream_handle(stream)
        source, target = as_image(image, channels, handle), device_array(output, handle)
        if not isinstance(source, DeviceArray) or target is None:
            raise InputError("predict_into takes an image and an output in GPU memory. For host memory, call predict.")
        if target.dtype != np.float32 or target.shape != source.shape[:2]:
            raise InputError(f"The output must be float32 {source.shape[:2]}, not {target.dtype} {target.shape}.")
        self._enqueue(source, target, handle)

    def enqueue(
        self,
        image: int,
        height: int,
        width: int,
        output: int,
        *,
        stream: Any = None,
        image_pitch: int | None = None,
        output_pitch: int | None = None,
        channels: Channels = "rgb",
    ) -> None:
        """`predict_into` on raw device pointers. A pitch is the bytes from one row to the next."""
        check_choice("channels", channels, Channels)
        handle = stream_handle(stream)
        source = from_pointer(image, (height, width, 3), np.uint8, image_pitch, handle)
        source.bgr = channels == "bgr"
        check_size(height, width)
        self._enqueue(source, from_pointer(output, (height, width), np.float32, output_pitch, handle), handle)

    def warm_up(self) -> None:
        """Load every graph now, rather than when the first image needs it."""
        with self._in_use():
            self.graphs.load_all()

    def close(self) -> None:
        """Wait for the calls in progress, then free the back end."""
        if os.getpid() == self._pid:
            with self._idle:
                self._closed = True
                self._idle.wait_for(lambda: not self._calls)
        self._finalizer()

    def __enter__(self) -> Self:
        self._check_usable()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise BackendError("A Runtime can't be copied or sent to another process. Make one there from the bundle.")

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:  # Before any lock: a fork may have copied one that is held.
            raise BackendError("This Runtime was made before a fork. Make a new one in each process.")
        if self._closed:
            raise BackendError("This Runtime is closed.")

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._check_usable()
        with self._idle:
            self._check_usable()
            self._calls += 1
        try:
            with as_backend_error(self.backend):
                yield
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def _fits(self, image: DeviceArray) -> bool:
        manifest = self.bundle.manifest
        return choose_fit(image.shape[0], image.shape[1], manifest.config.canvas, manifest.feed, self.large) == "pad"

    def _accept(self, image: Any, channels: Channels) -> Any:
        self._check_usable()
        if is_path(image):
            return image
        array = as_image(image, channels)
        if isinstance(array, DeviceArray):
            self.graphs.backend.accept_device_memory()
            if not self._fits(array):
                with self._in_use():
                    return self.graphs.backend.download(array)
        return array

    def _run(self, size: Size, batch: int, images: list) -> list[np.ndarray]:
        with self._in_use():
            return self.graphs.run(size, batch, images)

    def _predict(self, accepted: Any) -> Result:
        job = Job(accepted, self.bundle, self.large)
        run_jobs([job], self.bundle, self.graphs.batch, self._run)
        return job.result()

    def _enqueue(self, image: DeviceArray, output: DeviceArray, stream: int) -> None:
        with self._in_use():
            self.graphs.backend.accept_device_memory()
            if not self._fits(image):
                raise InputError(
                    f"A {image.shape[1]}x{image.shape[0]} image has to be resized for this model's canvas of "
                    f"{self.bundle.manifest.config.canvas}, which only predict does."
                )
            session = self.graphs.session(self.bundle.size_for(*image.shape[:2]))
            session.enqueue(image, output, stream)

    def _stream(self, images: Iterable[Any], channels: Channels, return_errors: bool) -> Iterator[Result | InputError]:
        def take(image: Any) -> Any:
            """Finish with the caller's memory before asking for more: a camera loop fills one buffer again."""
            try:
                accepted = self._accept(image, channels)
                if isinstance(accepted, DeviceArray):
                    return self._predict(accepted)
                return accepted if is_path(accepted) else accepted.copy()
            except InputError as error:
                return error

        def decode(source: Any) -> Item:
            try:
                return source if isinstance(source, Result | InputError) else Job(source, self.bundle, self.large)
            except InputError as error:
                return error

        batch = self.graphs.batch
        jobs = ordered_map(decode, map(take, images), self.workers)
        grouped = windows(jobs, BATCHES_IN_A_WINDOW * batch if batch > 1 else 1)
        in_flight = self.graphs.backend.runs_in_flight
        done = ordered_map(lambda window: run_jobs(window, self.bundle, batch, self._run), grouped, in_flight)
        with closing(jobs), closing(done):
            for window in done:
                for item in window:
                    if isinstance(item, InputError) and not return_errors:
                        raise item
                    yield item.result() if isinstance(item, Job) else item
                    self._check_usable()
