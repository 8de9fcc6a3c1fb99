"""The memory of the whole command."""

import shutil
import sys

import pytest
from PIL import Image

from tests.support import picture, python

COMMAND = """
import atexit, re
from pathlib import Path
from imlvit_deploy.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]))
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_folder_of_large_photos_peaks_like_one_of_them(micro, tmp_path):
    def peak(source):
        options = ["--output", tmp_path / f"{source.name}-out", "--bundle", micro, "--device", "cpu", "--threads", "4"]
        done = python("-c", COMMAND, "predict", source, *options)
        assert done.returncode == 0, done.stderr
        return int(done.stdout.split()[-1])

    (tmp_path / "in").mkdir()
    Image.fromarray(picture(60, 90)).resize((9000, 7200), Image.Resampling.NEAREST).save(tmp_path / "in/0.jpg")
    for index in (1, 2):
        shutil.copyfile(tmp_path / "in/0.jpg", tmp_path / f"in/{index}.jpg")
    assert peak(tmp_path / "in") < 1.25 * peak(tmp_path / "in/0.jpg")
