"""A process that ends a local Ray's processes when this one is killed.

The kernel ends Ray's daemons with their parent. Its agents stay behind, trying to report that to the daemons.
"""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

POLL_SECONDS = 0.25


@contextmanager
def ending_new_descendants() -> Iterator[None]:
    """If this process dies inside the block, so does every process that descends from one started inside it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    watcher = context.Process(target=_watch, args=(os.getpid(), theirs), daemon=True)
    watcher.start()
    theirs.close()
    try:
        ours.recv()
        yield
    finally:
        watcher.kill()
        watcher.join()
        ours.close()


def _watch(pid: int, connection: Connection) -> None:
    import psutil  # Importing Ray puts its own copy on `sys.path`, which a spawned process inherits.

    if hasattr(os, "setsid"):
        os.setsid()  # Out of reach of a signal to the whole job.
    driver = psutil.Process(pid)
    older = set(driver.children(recursive=True))
    started: set[psutil.Process] = set()
    connection.send("watching")
    # Orphans can't be traced to the driver, so they are noted while it lives. Its death closes the connection.
    with suppress(OSError, psutil.Error):
        while not connection.poll(POLL_SECONDS):
            started = {process for process in started if process.is_running()}
            started |= set(driver.children(recursive=True)) - older
    for process in started:
        with suppress(psutil.Error):  # psutil refuses an id that has since gone to another process.
            process.kill()
