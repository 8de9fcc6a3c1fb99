"""The web service, started as its usage line says, on loopback."""

import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from imlvit_deploy import Runtime
from tests.support import ROOT, orientation_tag, picture, save

httpx = pytest.importorskip("httpx")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
SCRIPT = ROOT / "export/service.py"


@pytest.fixture(scope="module")
def client(micro):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, SCRIPT, micro, str(port)], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any(f"running on http://127.0.0.1:{port}" in line for line in server.stderr)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as opened:
                yield opened
        finally:
            server.terminate()


def test_concurrent_uploads_each_get_their_files_result(client, micro, tmp_path):
    paths = [
        save(tmp_path / f"{seed}.jpg", picture(60 + 20 * seed, 100, seed), exif=orientation_tag(1 + seed % 8))
        for seed in range(12)
    ]
    with ThreadPoolExecutor(len(paths)) as pool:
        answers = list(pool.map(lambda path: client.post("/screen", content=path.read_bytes()), paths))
    with Runtime(micro) as runtime:
        assert [answer.json() for answer in answers] == [runtime.predict(path).to_dict() for path in paths]


def test_a_bad_upload_is_the_clients_error_and_the_next_is_served(client, tmp_path):
    path = save(tmp_path / "a.jpg", picture(60, 80))
    whole = path.read_bytes()
    for content, cause in {b"": "is empty", bytes(path): "not an image", whole[:-400]: "truncated"}.items():
        answer = client.post("/screen", content=content)
        assert answer.status_code == 422 and cause in answer.json()["detail"]
    assert client.post("/screen", content=whole).status_code == 200


@pytest.mark.parametrize("declares_its_length", [True, False])
def test_an_upload_past_the_limit_is_refused(client, declares_its_length):
    content = bytes(runpy.run_path(str(SCRIPT))["MAX_UPLOAD_BYTES"] + 1)
    answer = client.post("/screen", content=content if declares_its_length else iter([content]))
    assert answer.status_code == 413 and "at most" in answer.json()["detail"]
