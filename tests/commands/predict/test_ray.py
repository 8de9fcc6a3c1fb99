"""predict --ray, on a real local Ray."""

import ipaddress
import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from imlvit_deploy.commands.predict import STAGING
from imlvit_deploy.commands.predict.analysis import Task
from imlvit_deploy.commands.predict.cluster import MAX_DEATHS, ChunkAnalyser
from imlvit_deploy.commands.predict.lines import to_json
from tests.commands.predict.support import save_pages
from tests.support import picture, results, save

pytest.importorskip("ray")


def files(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name not in ("lock", "report.html")  # The report has the time in it.
    }


def is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_it_stays_on_loopback_survives_a_killed_worker_and_equals_one_process(cli, micro, tmp_path):
    for seed in range(400):
        save(tmp_path / f"in/{seed % 3}/{seed}.png", picture(30 + seed % 150, 70, seed))
    (tmp_path / "in/bad.jpg").touch()
    save_pages(tmp_path / "in" / os.fsdecode(b"sc\xe9n.tif"), 1, 2)
    options = ["--bundle", micro, "--device", "cpu", "--threads", "1", "--probabilities"]
    assert cli("predict", tmp_path / "in", "--output", tmp_path / "single", *options).code == 1

    ledger = tmp_path / "ray/results.jsonl"
    command = [sys.executable, "-m", "imlvit_deploy", "predict", "--ray", tmp_path / "in", "--output", ledger.parent]
    with (tmp_path / "log").open("w") as log, subprocess.Popen([*command, *options], stdout=log, stderr=log) as job:
        try:
            while not (ledger.exists() and ledger.stat().st_size):
                assert job.poll() is None, (tmp_path / "log").read_text()
                time.sleep(0.02)
            family, addresses, commands = psutil.Process(job.pid).children(recursive=True), set(), {}
            for process in [psutil.Process(job.pid), *family]:
                with suppress(psutil.Error):
                    commands[process] = " ".join(process.cmdline())
                    addresses |= {
                        end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end
                    }
            worker = next(process for process, command in commands.items() if command.startswith("ray::MapWorker"))
            raylet = next(process for process, command in commands.items() if "raylet/raylet" in command)
            assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            worker.kill()
            assert ledger.read_bytes().count(b"\n") < 400
            assert job.wait(300) == 1
        finally:
            job.terminate()
    assert addresses and all(map(is_loopback, addresses))
    assert not any("dashboard/dashboard.py" in command for command in commands.values())
    assert "402 done, 0 reused, 1 failed" in (tmp_path / "log").read_text()
    assert len(results(tmp_path / "ray")) == 403
    assert files(tmp_path / "ray") == files(tmp_path / "single")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_nothing_outlives_a_killed_driver(micro, tmp_path):
    for seed in range(200):
        save(tmp_path / f"in/{seed}.png", picture(30, 30, seed))
    ledger = tmp_path / "out/results.jsonl"
    arguments = ["predict", "--ray", tmp_path / "in", "--output", ledger.parent, "--bundle", micro, "--device", "cpu"]
    with subprocess.Popen([sys.executable, "-m", "imlvit_deploy", *arguments]) as job:
        while not (ledger.exists() and ledger.stat().st_size):
            assert job.poll() is None
            time.sleep(0.02)
        family = psutil.Process(job.pid).children(recursive=True)
        titles = " ".join(" ".join(process.cmdline()) for process in family if is_alive(process))
        job.kill()
    assert "agent" in titles.lower()
    deadline = time.monotonic() + 20  # Left to themselves, the agents stay longer than this.
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.1)
    survivors = list(filter(is_alive, family))
    for process in survivors:
        process.kill()
    assert not survivors


def test_a_worker_names_missing_storage_and_gives_up_on_images_that_kill_workers(micro, tmp_path):
    batch = {"item": [to_json(Task("/photos/a.png", "a.png", "settings", ["mask"]))]}
    worker = ChunkAnalyser(micro, "identity", tmp_path, {"device": "cpu"})
    assert "shared storage" in worker(batch)["fault"][0]
    (tmp_path / STAGING).mkdir(parents=True)
    for _ in range(MAX_DEATHS):
        assert "different bundle" in worker(batch)["fault"][0]
    assert "workers died" in json.loads(worker(batch)["line"][0])["error"]
