"""glibc keeps what a thread frees for that thread. Photos take turns on many threads, and each would keep one's worth.

These calls affect the whole process, which is why the command makes them and `Runtime` does not.
"""

import ctypes
import platform

from PIL import Image

ALWAYS_MAPPED_BYTES = 64 * 2**20
"""Above glibc's highest threshold of 32 MiB, a block goes back to the system as soon as it is freed."""


def decode_into_large_blocks() -> None:
    Image.core.set_block_size(ALWAYS_MAPPED_BYTES)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
