"""The one way in which work is overlapped here."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """`map` on threads, never more than `workers` items ahead. If `items` fails, what it gave is delivered first."""
    pending: deque[Future[R]] = deque()
    failure = None
    source = iter(items)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="imlvit")
    try:
        while True:
            try:
                pending.append(pool.submit(function, next(source)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            while pending and (len(pending) > workers or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if failure:
            raise failure
    finally:
        pool.shutdown(cancel_futures=True)
