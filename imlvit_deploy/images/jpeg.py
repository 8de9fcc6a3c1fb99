"""Telling a JPEG that only lacks its end marker from one that is cut short.

libjpeg paints over missing data with a warning, which Pillow drops, so the decoder can't be asked which it is.
"""

import io
import re
import zlib
from collections.abc import Iterator
from itertools import product

from imlvit_deploy.errors import InputError
from imlvit_deploy.images.bands import bands
from imlvit_deploy.images.formats import read_header

END = b"\xff\xd9"
START_OF_SCAN = b"\xff\xda"
MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
"""The end marker, or one that starts a segment. Within a scan's data, 0xFF is followed by 0 or a restart number."""
RESTARTS = [bytes([0xFF, 0xD0 + number]) for number in range(8)]
COEFFICIENTS = 64
FILLERS = [bytes([byte]) * 64 for byte in (0x00, 0xFE, 0x6D, 0x92, 0xCB, 0x37)]
"""Several, as in the last block of a scan two of them can both happen to mean "nothing more"."""


def with_end_marker(content: bytes) -> bytes:
    """A whole JPEG: the content, with the end marker added if that is all it lacks."""
    if content.endswith(END):
        return content
    segments = list(_segments(content))
    if segments and segments[-1][0] == END:  # Other data follows it, such as a motion photo's video.
        return content
    scans = [body for marker, body in segments if marker == START_OF_SCAN]
    if _scans_cover_the_image(content, scans):
        content = content.rstrip(b"\xff")  # Half of the end marker.
        unpadded = content.rstrip(b"\x00")
        if unpadded.endswith(b"\xff"):
            unpadded += b"\x00"
        if _last_scan_is_whole(unpadded):
            return unpadded + END
        # Zeros are the scan's own if it ends exactly with them. Otherwise they stand where its data was lost.
        if unpadded != content and _last_scan_is_whole(content) and not _last_scan_is_whole(content[:-1]):
            return content + END
    raise InputError("the JPEG data is truncated, so part of the picture is missing")


def _segments(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each marker with its segment's body, up to the end marker or to a segment that is cut."""
    position = 0
    while found := MARKER.search(content, position):
        if found[0] == END:
            yield END, b""
            return
        length = int.from_bytes(content[found.end() : found.end() + 2])
        position = found.end() + max(length, 2)
        if position > len(content):
            return
        yield found[0], content[found.end() + 2 : position]


def _scans_cover_the_image(content: bytes, scans: list[bytes]) -> bool:
    """Whether the scans' headers promise the last bit of every coefficient of every colour component."""
    image = read_header("JPEG", io.BytesIO(content))
    covered: set[tuple[int, int]] = set()
    for scan in scans:
        components = scan[1:-3:2]
        first, last, bits = scan[-3:]
        if not image.info.get("progressive"):
            covered.update(product(components, range(COEFFICIENTS)))
        elif bits & 0x0F == 0:
            covered.update(product(components, range(first, last + 1)))
    return len(covered) == len(image.getbands()) * COEFFICIENTS


def _last_scan_is_whole(content: bytes) -> bool:
    """A whole scan decodes alike whatever follows it. One that is cut reads on into what follows, or its restarts."""
    endings = [filler + filler.join(RESTARTS) + filler + END for filler in FILLERS]
    first = _checksum(content + endings[0])
    return all(_checksum(content + ending) == first for ending in endings[1:])


def _checksum(content: bytes) -> int:
    image = read_header("JPEG", io.BytesIO(content))
    checksum = 0
    for rows in bands(image.height, image.width):
        checksum = zlib.crc32(image.crop((0, rows.start, image.width, rows.stop)).tobytes(), checksum)
    return checksum
