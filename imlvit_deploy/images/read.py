"""Image files to RGB pixels. Pillow decodes them, as it did for the model's training."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from imlvit_deploy.errors import BackendError, InputError
from imlvit_deploy.images.arrays import check_size
from imlvit_deploy.images.orientation import TURNS, as_stored
from imlvit_deploy.system.environment import require

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "AVIF", "GIF", "PPM", "JPEG2000")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".webp", ".bmp"),
    *(".avif", ".heic", ".heif", ".hif", ".gif", ".ppm", ".pgm", ".jp2"),
}
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
HEADER = 64
TAG = ExifTags.Base


class Photo(NamedTuple):
    pixels: np.ndarray
    """(height, width, 3) uint8 RGB, as stored."""
    orientation: int = 1


def read_photo(path: str | os.PathLike[str]) -> Photo:
    with _opened(Path(path)) as image:
        if image.format in ("TIFF", "HEIF"):  # These two decoders turn the picture themselves.
            orientation = _valid(image.info.get("original_orientation") or image.getexif().get(TAG.Orientation))
            return Photo(np.ascontiguousarray(as_stored(_rgb(image), orientation)), orientation)
        pixels = _rgb(image)
        with suppress(Exception):  # Viewers show a photo with unreadable EXIF data as stored.
            return Photo(pixels, _valid(image.getexif().get(TAG.Orientation)))
        return Photo(pixels)


def looks_like_image(path: Path) -> bool:
    """By name or by content. The `._` files that macOS leaves beside photos have only the name."""
    if path.suffix.lower() in SUFFIXES and not path.name.startswith("._"):
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(HEADER)
            name = _format(start)
            # Two letters make a BMP's or a PPM's signature, so plain text can have it.
            return name is not None and name != "PPM" and (name != "BMP" or b"\0" in start)
    return False


def _format(start: bytes) -> str | None:
    if start[4:8] == b"ftyp" and start[8:12] in HEIF_BRANDS and b"avif" not in start:
        return "HEIF"
    Image.init()
    return next((name for name in FORMATS if (accepts := Image.OPEN[name][1]) and accepts(start) is True), None)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    name = None
    try:
        if path.exists() and not path.is_file():
            raise InputError("it is a folder" if path.is_dir() else "it is not a regular file")
        with path.open("rb") as file:
            start = file.read(HEADER)
            name = _format(start)
            if name is None:
                raise InputError("it is not an image in a supported format" if start else "the file is empty")
            file.seek(0)
            image = _header(name, file)
            check_size(image.height, image.width)
            _choose_page(image)
            yield image
    except (InputError, BackendError) as error:
        raise InputError(f"Can't read {path}: {error}.") from None
    except MemoryError:
        raise InputError(f"Can't read {path}: there is not enough memory to decode it.") from None
    except Exception as error:  # A damaged file can fail anywhere in a decoder.
        cause = f"the {name} data is truncated or damaged ({error})" if name else getattr(error, "strerror", error)
        raise InputError(f"Can't read {path}: {cause}.") from None


def _header(name: str, file: IO[bytes]) -> Any:
    if name == "HEIF":
        require("heic", "HEIC")
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    # Image.open would apply Pillow's pixel limit, which is below a phone's 200 megapixels and is the host program's.
    try:
        return Image.OPEN[name][0](file, "")
    except Image.DecompressionBombError as error:
        raise InputError(f"it is over the pixel limit for {name} ({error})") from None


def _choose_page(image: Any) -> None:
    """Refuse a file of several pictures. An MPO's others are previews or a second view, and so are reduced TIFFs."""
    pages = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if image.format == "TIFF":
        full = []
        for page in range(pages):
            image.seek(page)
            if not image.tag_v2.get(TAG.NewSubfileType, 0) & 1:
                full.append(page)
        image.seek(full[0] if full else 0)
        if not full or TAG.DNGVersion in image.tag_v2:
            raise InputError("it is a camera's raw file, of which only a preview can be read; develop it first")
        pages = len(full)
        check_size(image.height, image.width)
        # With its memory in place, the TIFF decoder skips Pillow's pixel limit too.
        image.im = Image.new(image.mode, (image.tag_v2[TAG.ImageWidth], image.tag_v2[TAG.ImageLength]), None).im
    if pages > 1:
        raise InputError(f"it has {pages} pages or frames; save each as its own file")


def _rgb(image: Any) -> np.ndarray:
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):  # Pillow would clip these.
        white = 2 ** tags.get(TAG.BitsPerSample, (16,))[0] - 1
        levels = np.rint(np.arange(2**16).clip(max=white) * (255 / white)).astype(np.uint8)
        grey = (255 - levels if tags.get(TAG.PhotometricInterpretation) == 0 else levels)[np.asarray(image)]
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode in ("I", "F"):
        raise InputError(
            "its samples are signed, 32-bit or floating point, with no fixed white; save it as 8 or 16-bit"
        )
    image.load()
    image.info.pop("transparency", None)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _valid(orientation: Any) -> int:
    return int(orientation) if orientation in TURNS else 1
