"""glibc keeps what a thread frees for that thread. Photos take turns on many threads, and each would keep one's worth.

This setting affects the whole process, which is why the command makes it and `Runtime` does not.
"""

from PIL import Image

ALWAYS_MAPPED_BYTES = 64 * 2**20
"""Above glibc's highest threshold of 32 MiB, a block goes back to the system as soon as it is freed."""


def decode_into_large_blocks() -> None:
    Image.core.set_block_size(ALWAYS_MAPPED_BYTES)
