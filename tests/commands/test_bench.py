import json
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import picture, save

STEPS = ["decode", "fit", "upload", "compute", "download", "mask"]


def test_bench_reports_every_back_end_and_the_reference(cli, micro, tmp_path):
    done = cli(
        "bench", "--bundle", micro, "--seconds", 0, "--size", "90x60", "--device", "cpu", "--json", tmp_path / "b.json"
    )
    assert done.code == 0, done.err
    report = json.loads((tmp_path / "b.json").read_text())
    rows = {row["name"]: row for row in report["results"]}
    assert {*rows, *report["unusable"]} == {"openvino", "onnxruntime-cpu", "reference"}
    assert report["hardware"]["cores"] and report["versions"]["numpy"]
    for name, row in rows.items():
        assert name in done.out and row["parity"]["largest"] < 1e-4 and row["peak_memory_bytes"] > 1e7
        assert row["speedup"] == rows["reference"]["latency_ms"]["p50"] / row["latency_ms"]["p50"]
        assert list(row["compute_ms"]) == ["p50", "p90", "p99"] and row["images_per_second"] > 0
    assert list(rows["openvino"]["steps_ms"]["1"]) == STEPS and "ms for each image" in done.out


@pytest.fixture
def bench(cli, micro, tmp_path):
    assert cli("package", "--bundle", micro, "--for", "cpu", "--output", tmp_path / "slim").code == 0  # No reference.
    return lambda *options: cli(
        "bench", "--bundle", tmp_path / "slim", "--seconds", 0, "--backend", "openvino", *options
    )


def test_a_baseline_fails_on_a_slowdown_past_the_stated_share(bench, tmp_path):
    save(tmp_path / "photos/large.jpg", picture(300, 200))
    images, baseline = ("--images", tmp_path / "photos"), tmp_path / "baseline.json"
    done = bench(*images, "--json", baseline)
    assert done.code == 0 and "Not timed: reference" in done.out and "packaged for cpu" in done.out
    report = json.loads(baseline.read_text())
    for milliseconds, options, code in [(1e9, (), 0), (1e-6, (), 1), (1e-6, ("--max-slowdown", 1e15), 0)]:
        report["results"][0]["latency_ms"]["p50"] = milliseconds
        baseline.write_text(json.dumps(report))
        done = bench(*images, "--baseline", baseline, *options)
        assert done.code == code and ("slowed down by more than 10%" in done.err) == bool(code)
    assert "was measured on 1 images" in bench("--baseline", baseline).err
    assert "overwrite an input" in bench(*images, "--baseline", baseline, "--json", baseline).err
    assert "not a file that `bench --json` wrote" in bench("--baseline", tmp_path / "photos/large.jpg").err


def test_each_batch_size_is_timed_on_a_gpu(fake_gpu, format1):
    from imlvit_deploy.commands.bench.run import workload_of_size
    from imlvit_deploy.commands.bench.runners import RuntimeRunner

    fake_gpu.graph_folders.append(format1)
    runner = RuntimeRunner(format1, "tensorrt")
    _, steps = runner.sample(workload_of_size(runner.runtime.bundle, None).files[0])
    assert {batch: times["compute"] for batch, times in steps.items()} == {1: 0.005, 2: 0.0025}  # The fake's clock.
    runner.runtime.close()


def test_its_processes_end_when_it_is_terminated(micro):
    command = [sys.executable, "-m", "imlvit_deploy", "bench", "--bundle", micro, "--seconds", "600"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        while not any(child.memory_info().rss > 5e7 for child in psutil.Process(job.pid).children()):
            time.sleep(0.05)
        children = psutil.Process(job.pid).children()
        job.terminate()
    _, alive = psutil.wait_procs(children, timeout=20)
    assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
