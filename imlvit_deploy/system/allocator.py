"""glibc keeps what a thread frees for that thread, so each thread that has decoded a photo would keep one's worth."""

import ctypes
import platform


def return_freed_memory() -> None:
    """Give memory that is free back to the system. It changes no setting of the host program's."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
