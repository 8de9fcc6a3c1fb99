"""What a file's header says: its format, its pages, and the memory that decoding it takes."""

from collections.abc import Iterator
from itertools import count, islice
from typing import IO, Any

from PIL import ExifTags, Image

from imlvit_deploy.errors import InputError
from imlvit_deploy.images.arrays import check_size
from imlvit_deploy.system.environment import require

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "AVIF", "GIF", "PPM", "JPEG2000")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
SIGNATURE_BYTES = 64
WITH_A_PRIMARY_IMAGE = ("MPO", "HEIF")
"""Their other images are previews, depth maps or a second view."""
DECODED_ROW_BY_ROW = ("JPEG", "MPO", "PNG", "BMP", "PPM")
TAG = ExifTags.Base


def format_of(start: bytes) -> str | None:
    """The supported format that a file with these first bytes is in."""
    if start[4:8] == b"ftyp" and start[8:12] in HEIF_BRANDS and b"avif" not in start:
        return "HEIF"
    Image.init()
    return next((name for name in FORMATS if (accepts := Image.OPEN[name][1]) and accepts(start) is True), None)


def required_format(start: bytes) -> str:
    name = format_of(start)
    if name is None:
        raise InputError("it is not an image in a supported format" if start else "the file is empty")
    return name


def read_header(name: str, file: IO[bytes]) -> Any:
    """A Pillow image that has not been decoded."""
    file.seek(0)
    if name == "HEIF":
        require("heic", "HEIC")
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    # Image.open would apply Pillow's pixel limit, which is below a phone's 200 megapixels and is the host program's.
    try:
        return Image.OPEN[name][0](file, "")
    except Image.DecompressionBombError as error:
        raise InputError(f"it is over the pixel limit for {name} ({error})") from None


def full_pages(tiff: Any) -> Iterator[int]:
    """Seek to each frame of a TIFF that is a page, rather than a reduced copy of one, and yield its number."""
    for frame in count():
        try:
            tiff.seek(frame)
        except EOFError:
            return
        if not tiff.tag_v2.get(TAG.NewSubfileType, 0) & 1:
            yield frame


def choose_page(image: Any, page: int | None) -> None:
    """Go to the picture that is to be analysed, and check its size. With no `page`, there must be only one."""
    if image.format == "TIFF":
        is_raw = TAG.DNGVersion in image.tag_v2
        frames = list(islice(full_pages(image), None if page is None else page + 1))
        if is_raw or not frames:
            raise InputError("it is a camera's raw file, of which only a preview can be read; develop it first")
        if page is None and len(frames) > 1:
            raise InputError(
                f"it has {len(frames)} pages; pass each as its own image, or use `imlvit-deploy predict`, "
                "which gives each page a result"
            )
    else:
        frames = [image.tell()]
        check_size(image.height, image.width)  # Before the frames are counted, which reads the whole file.
        if image.format not in WITH_A_PRIMARY_IMAGE and getattr(image, "n_frames", 1) > 1:
            raise InputError(f"it has {image.n_frames} pages or frames; save each as its own file")
    if (page or 0) >= len(frames):
        raise InputError(f"it has no page {page}, as its pages count from 0 to {len(frames) - 1}")
    image.seek(frames[page or 0])
    check_size(image.height, image.width)


def decoding_bytes(image: Any) -> int:
    """About the most memory that decoding takes. Pillow's RGB is 4 bytes a pixel; other decoders hold more copies."""
    plain = image.format in DECODED_ROW_BY_ROW and image.mode in ("RGB", "L") and not image.info.get("progressive")
    return image.height * image.width * (5 if plain else 16)
