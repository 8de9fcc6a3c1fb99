"""Running out of memory on one image is that image's error, and the next may do better."""

from collections.abc import Iterator
from contextlib import contextmanager

from imlvit_deploy.errors import InputError
from imlvit_deploy.system.environment import opencv


@contextmanager
def enough_memory(purpose: str) -> Iterator[None]:
    """`purpose` ends the sentence "There is not enough memory to ..."."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or _opencv_ran_out(error):
            raise InputError(f"There is not enough memory to {purpose}.") from None
        raise


def _opencv_ran_out(error: Exception) -> bool:
    is_opencvs = type(error).__module__ == "cv2" and isinstance(error, opencv().error)
    return is_opencvs and ("Insufficient memory" in str(error) or "bad_alloc" in str(error))
