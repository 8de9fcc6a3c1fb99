"""What there is to hand on, and how long a packaged bundle takes from the start of a process to its first mask."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import kept_bundle, record
from benchmarks.photos import UNSEEN
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.export.package import package

FIRST_MASK = """
import sys, time
from imlvit_deploy import Runtime
runtime = Runtime(sys.argv[1], allow_standin=True)
runtime.predict(sys.argv[2]).mask
first = time.time()
runtime.predict(sys.argv[2]).mask
print(first, time.time() - first, runtime.precision)
"""


def cold_start(bundle: Path) -> dict[str, object]:
    firsts, inferences = [], []
    for _ in range(5):
        start = time.time()
        answer = subprocess.check_output([sys.executable, "-c", FIRST_MASK, bundle, UNSEEN[0]], text=True)
        first, inference, precision = answer.split()
        firsts.append(float(first) - start)
        inferences.append(float(inference))
    medians = {"first_mask_seconds": statistics.median(firsts), "inference_seconds": statistics.median(inferences)}
    return medians | {"computed_in": precision}


def main() -> None:
    bundle = Bundle(kept_bundle("sam"))
    figures: dict[str, object] = {"model.onnx": (bundle.path / "model.onnx").stat().st_size}
    with tempfile.TemporaryDirectory() as scratch:
        for target in ("cpu", "cuda", "tensorrt"):
            manifest = package(bundle, target, Path(scratch, target))
            figures[target] = sum(Path(scratch, target, name).stat().st_size for name in manifest.files)
        figures["cold_start"] = cold_start(Path(scratch, "cpu"))
    print(figures)
    record("shipping", figures)


if __name__ == "__main__":
    main()
