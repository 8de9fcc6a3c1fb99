"""predict --ray, on a real local Ray."""

import ipaddress
import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from imlvit_deploy.commands.predict.cluster import ATTEMPTS, MAX_DEATHS, Worker
from imlvit_deploy.commands.predict.outputs import Task
from imlvit_deploy.system.files import digest
from tests.support import picture, results, save

pytest.importorskip("ray")


def files(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != "lock"
    }


def is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_it_stays_on_loopback_survives_a_killed_worker_and_equals_one_process(cli, micro, tmp_path):
    for seed in range(400):
        save(tmp_path / f"in/{seed % 3}/{seed}.png", picture(30 + seed % 150, 70, seed))
    (tmp_path / "in/bad.jpg").touch()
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
    assert "400 done, 0 reused, 1 failed" in (tmp_path / "log").read_text()
    assert len(results(tmp_path / "ray")) == 401
    assert files(tmp_path / "ray") == files(tmp_path / "single")


def test_a_worker_names_missing_storage_and_gives_up_on_images_that_kill_workers(micro, tmp_path):
    task = Task("/photos/a.png", "a.png", None, "settings", ["mask"])
    worker, batch = Worker(micro, "identity", tmp_path, {"device": "cpu"}), {"item": [json.dumps(task)]}
    assert "shared storage" in worker(batch)["record"][0]
    (tmp_path / "results.jsonl").touch()
    (tmp_path / ATTEMPTS).mkdir(parents=True)
    assert "different bundle" in worker(batch)["record"][0]
    (tmp_path / ATTEMPTS / digest([task])).write_bytes(b"." * MAX_DEATHS)
    assert "workers died" in json.loads(worker(batch)["record"][0])["error"]
