"""The one way in which work is overlapped here."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(
    function: Callable[[T], R],
    items: Iterable[T],
    workers: int,
    weight: Callable[[T], int] = lambda item: 0,
    budget: float = math.inf,
) -> Generator[R, None, None]:
    """`map` on threads, never more than `workers` items ahead. If `items` fails, what it gave is delivered first.

    The items in flight weigh no more than `budget` together, usually in bytes. One that is heavier goes alone: the
    next is not even asked for until the caller has come back from its result. No reference to a delivered item or
    result is kept, so a caller that keeps none either has the memory back by then. (`zip`, `tee` and `enumerate` do
    keep one, and so does the variable of a `for` loop.)
    """
    pending: deque[Future[R]] = deque()
    weights: deque[int] = deque()

    def deliver() -> R:
        weights.popleft()
        return pending.popleft().result()

    failure = None
    source = iter(items)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="imlvit")
    try:
        while True:
            try:
                item = next(source)
                item_weight = weight(item)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            while pending and sum(weights) + item_weight > budget:
                yield deliver()
            pending.append(pool.submit(function, item))
            weights.append(item_weight)
            del item
            while pending and (len(pending) > workers or sum(weights) >= budget or pending[0].done()):
                yield deliver()
        while pending:
            yield deliver()
        if failure:
            raise failure
    finally:
        pool.shutdown(cancel_futures=True)
