"""The Dockerfile's own commands, with a folder standing for the image's root."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, picture, python, results, save


def test_its_commands_give_an_image_that_starts_without_checking_or_writing(cli, micro, tmp_path):
    context, root = tmp_path / "context", tmp_path / "root"
    assert python("-m", "hatchling", "build", "-t", "wheel", "-d", context / "dist").returncode == 0
    assert cli("package", "--bundle", micro, "--for", "cpu", "--output", context / "slim").code == 0
    shutil.rmtree(context / "slim/engines")  # As if it had been packaged on another kind of machine.
    # The wheel goes into the image's own folder, and its dependencies are this environment's.
    environment = os.environ | {"PIP_TARGET": str(root / "site"), "PIP_NO_DEPS": "1", "PYTHONPATH": str(root / "site")}
    environment["PATH"] = os.pathsep.join(map(str, [root / "site/bin", Path(sys.executable).parent, os.defpath]))
    options = {"env": environment, "cwd": tmp_path, "check": True, "capture_output": True, "text": True}

    text = re.sub(r"(?<=[ \"])/(?=wheels|model)", f"{root}/", (ROOT / "export/Dockerfile").read_text())
    for instruction, arguments in re.findall(r"^(COPY|RUN) (.*)", text, re.MULTILINE):
        if instruction == "COPY":
            shutil.copytree(context / arguments.split()[0], arguments.split()[1])
        else:
            subprocess.run(arguments, shell=True, **options)

    records = {path: path.read_bytes() for path in (root / "model/engines").iterdir()}
    entry_point = json.loads(re.search(r"ENTRYPOINT (.*)", text)[1])
    done = subprocess.run([*entry_point, save(tmp_path / "a.png", picture(50, 60)), "--output", "out"], **options)
    assert "Checking" not in done.stderr and results(tmp_path / "out")["a.png"]["width"] == 60
    assert records == {path: path.read_bytes() for path in (root / "model/engines").iterdir()}
    subprocess.run(["chmod", "-R", "u+w", root], check=True)
