"""What the tests of `predict` share."""

import re
import tarfile

from PIL import Image

from imlvit_deploy.commands.predict import REPORT, RESULTS
from imlvit_deploy.system.files import sha256
from tests.support import ROOT, picture, results


def counts(done):
    """(done, reused, failed), as the terminal has them."""
    return tuple(map(int, re.search(r"(\d+) done, (\d+) reused, (\d+) failed", done.out).groups()))


def save_pages(path, *seeds):
    first, *rest = (Image.fromarray(picture(40 + seed, 50, seed)) for seed in seeds)
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, save_all=True, append_images=rest)


def assert_in_order(output, users_files=()):
    """Every file that a line lists is there as recorded, and there is no other."""
    listed = [file for line in results(output).values() for file in line.get("outputs", {}).values()]
    assert [sha256(output / file["file"]) for file in listed] == [file["sha256"] for file in listed]
    present = {path.relative_to(output).as_posix() for path in output.rglob("*") if path.is_file()}
    expected = [*(file["file"] for file in listed), RESULTS, REPORT, *users_files]
    assert sorted(present - {".imlvit-deploy/lock"}) == sorted(expected)


def unpack_release(folder):
    """`masks/` is what version 0.1 made of `photos/` with `format1/` and `--device cpu --overlay --probabilities`."""
    for name in ("format1", "output-0.1"):
        with tarfile.open(ROOT / f"tests/frozen/{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    # As if it had been written here.
    ledger = folder / "masks" / RESULTS
    ledger.write_text(re.sub(r'/[^" ]*/photos/', f"{folder}/photos/", ledger.read_text()))
