"""`predict_many`: decoding, computing and resizing overlap, while what is in flight stays within a budget of bytes."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing

import numpy as np

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.errors import InputError
from imlvit_deploy.model.config import Size
from imlvit_deploy.runtime.job import Job, run_jobs
from imlvit_deploy.runtime.lifetime import Lifetime
from imlvit_deploy.runtime.result import Result
from imlvit_deploy.system.threads import ordered_map

BYTES_IN_FLIGHT = 320 * 2**20
"""Five photos of 12 megapixels. An image that needs more than this goes through alone."""
BATCHES_IN_A_GROUP = 3


def answers(
    jobs: Iterable[Job], bundle: Bundle, lifetime: Lifetime, workers: int, return_errors: bool
) -> Iterator[Result | InputError]:
    """Each job's result or error, in order. Jobs go through in groups, within which batches are formed."""
    batch = lifetime.graphs.batch
    runs_in_flight = lifetime.graphs.backend.runs_in_flight
    decoders = ThreadPoolExecutor(workers, thread_name_prefix="imlvit-decoder")
    abandoned = threading.Event()

    def run_unless_abandoned(size: Size, count: int, pieces: list) -> list[np.ndarray]:
        if abandoned.is_set():
            raise CancelledError
        return lifetime.run(size, count, pieces)

    def run_on_a_runner(size: Size, count: int, pieces: list) -> list[np.ndarray]:
        with lifetime.in_use():
            running = lifetime.runners.submit(run_unless_abandoned, size, count, pieces)
        return running.result()

    def process(group: list[Job]) -> deque[Result | InputError]:
        list(decoders.map(Job.prepare, group))
        run_jobs(group, bundle, batch, run_on_a_runner)
        return deque(decoders.map(Job.finish, group))

    group_size = BATCHES_IN_A_GROUP * batch if batch > 1 else 1
    groups_in_flight = runs_in_flight + max(1, workers // group_size)
    groups = grouped(jobs, group_size, BYTES_IN_FLIGHT // 2)
    finished = ordered_map(process, groups, groups_in_flight, weight_of, BYTES_IN_FLIGHT)
    with decoders, closing(finished):
        try:
            lifetime.check()
            for group in finished:
                while group:
                    if isinstance(group[0], InputError) and not return_errors:
                        raise group[0]
                    yield group.popleft()  # No variable here keeps it alive once the caller has dropped it.
                    lifetime.check()
        finally:
            abandoned.set()


def grouped(jobs: Iterable[Job], size: int, weight: int) -> Iterator[list[Job]]:
    """Neighbouring jobs. A group ends once it has this size or this weight."""
    group: list[Job] = []
    try:
        for job in jobs:
            group.append(job)
            if len(group) >= size or weight_of(group) >= weight:
                yield group
                group = []
    except Exception:
        yield group  # What the caller's iterable gave before it failed is still answered.
        raise
    yield group


def weight_of(group: list[Job]) -> int:
    return sum(job.weight for job in group)
