"""The predict command as a user runs it: on many files, on large photos, and beside inference alone."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks import SMALL_MODEL, kept_bundle, record, standin_bundle
from imlvit_deploy import Runtime
from imlvit_deploy.images.fit import resized
from imlvit_deploy.images.synthetic import synthetic_photo

COMMAND = """
import atexit
from imlvit_deploy.commands.bench.process import peak_memory
from imlvit_deploy.cli import main
atexit.register(lambda: print(peak_memory()))
main()
"""
PHOTOS = 8


def photos(folder: Path, count: int, height: int, width: int) -> Path:
    folder.mkdir()
    for index in range(count):
        if index < 8:
            pixels = resized(synthetic_photo(min(height, 2000), min(width, 3000), index), height, width)
            Image.fromarray(pixels).save(folder / f"{index}.jpg", quality=92)
        else:
            shutil.copyfile(folder / f"{index % 8}.jpg", folder / f"{index}.jpg")
    return folder


def predict(bundle: Path, source: Path, *options: str) -> dict[str, float]:
    output = source.with_name(f"{source.name}{''.join(options)}-out")
    command = [sys.executable, "-c", COMMAND, "predict", source, "--bundle", bundle, "--output", output, *options]
    start = time.perf_counter()
    done = subprocess.run([*command, "--allow-standin"], capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "peak_bytes": int(done.stdout.split()[-1]),
        "report_bytes": (output / "report.html").stat().st_size,
    }


def inference_alone(bundle: Path, height: int, width: int) -> float:
    image = synthetic_photo(height, width, 0)
    with Runtime(bundle, allow_standin=True) as runtime:
        runtime.predict(image)
        start = time.perf_counter()
        for _ in range(PHOTOS):
            runtime.predict(image)
        return (time.perf_counter() - start) / PHOTOS


def main() -> None:
    figures: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        small, full = standin_bundle(root / "small", SMALL_MODEL), kept_bundle("sam")
        for bundle in (small, full):
            with Runtime(bundle, allow_standin=True) as runtime:
                runtime.warm_up()
        for count in (1000, 10_000):
            figures[f"{count} files"] = predict(small, photos(root / f"many{count}", count, 256, 384))
        figures["10000 files again"] = predict(small, root / "many10000")
        for height, width in ((256, 384), (683, 1024), (4000, 6000)):
            one = predict(full, photos(root / f"one{width}", 1, height, width))
            many = predict(full, photos(root / f"more{width}", 1 + PHOTOS, height, width))
            figures[f"{width}x{height}"] = {
                "one_photo": one,
                "many_photos": many,
                "seconds_for_each_further_photo": (many["seconds"] - one["seconds"]) / PHOTOS,
                "seconds_for_inference_alone": inference_alone(full, min(height, 683), min(width, 1024)),
            }
        figures["6000x4000 with every output"] = predict(full, root / "one6000", "--overlay", "--probabilities")
    for name, value in figures.items():
        print(name, value)
    record("scale", figures)


if __name__ == "__main__":
    main()
