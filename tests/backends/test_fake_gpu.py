"""The GPU code paths against the fake GPU, with engines that tensorrt-rtx really builds."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from imlvit_deploy import BackendError, InputError, ParityError, Runtime
from imlvit_deploy.backends import tensorrt_build
from imlvit_deploy.backends.onnxruntime import CPU, CUDA, import_onnxruntime
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.cuda import bgr
from tests.support import ROOT, micro_checkpoint, oracle_model, picture, python

MODEL = micro_checkpoint().model
IMAGE = picture(70, 100)
EMPTY = np.zeros((70, 100), np.float32)


def assert_right(probability, image=IMAGE, model=MODEL):
    assert Parity.between(probability, model.predict(image)).largest < 0.01


def engines(bundle):
    return sorted(bundle.glob("engines/*.engine"))


@pytest.fixture
def fresh(fake_gpu, micro_copy):
    fake_gpu.graph_folders.append(micro_copy)
    return micro_copy


@pytest.fixture
def gpu(fake_gpu, micro):
    fake_gpu.graph_folders.append(micro)
    with Runtime(micro, "tensorrt") as runtime:
        yield runtime


def caller_stream(fake_gpu):
    from tests.fake_gpu import PRIMARY, Stream

    stream = Stream(fake_gpu.stack[-1] if fake_gpu.stack else PRIMARY)
    return SimpleNamespace(handle=fake_gpu.new(stream), run=stream.run, add=stream.add)


def test_a_call_is_one_graph_launch_and_copies_only_the_images_own_pixels(gpu, fake_gpu):
    gpu.predict(picture(128, 128, 1))  # What it leaves on the canvas must not leak into the next.
    fake_gpu.copied.clear()
    fake_gpu.calls.clear()
    assert_right(gpu.predict(IMAGE).probability)
    assert fake_gpu.copied == {"up": 70 * 100 * 3, "down": 70 * 100 * 4}
    assert (fake_gpu.calls["cuGraphLaunch"], fake_gpu.calls["cuMemAlloc"]) == (1, 0)
    assert (gpu.backend, gpu.device, gpu.precision) == ("tensorrt-rtx", "cuda:0", "fp16")


def test_closing_frees_everything_and_restores_the_context(gpu, fake_gpu):
    gpu.close()
    assert (fake_gpu.live, fake_gpu.blocks, fake_gpu.stack) == ({}, {}, [])


def test_build_keeps_the_fastest_form_that_passes(fresh, fake_gpu, cli):
    fake_gpu.milliseconds, fake_gpu.wrong_forms = {"folded": 1, "masked": 2, "hybrid": 3}, {"folded"}
    done = cli("build", "--bundle", fresh)
    assert done.code == 0 and "masked attention" in done.out
    record = json.loads(next(fresh.glob("engines/passed-*.json")).read_text())
    assert (record["form"], record["seconds"], list(record["rejected"])) == (
        "masked",
        {"hybrid": 0.003, "masked": 0.002},
        ["folded"],
    )
    assert [path.name for path in engines(fresh)] == [record["engine"]["file"]]
    assert (fake_gpu.live, fake_gpu.blocks) == ({}, {})


def test_an_engine_that_misses_parity_is_deleted_and_never_used(fresh, fake_gpu, caplog):
    fake_gpu.wrong_forms = {"hybrid", "folded", "masked"}
    with pytest.raises(ParityError, match="misses fp16 parity"):
        Runtime(fresh, "tensorrt")
    assert not engines(fresh) and not list(fresh.glob("engines/passed-*.json"))
    with Runtime(fresh) as runtime:
        assert runtime.device == "cpu"
    assert "Not using tensorrt-rtx" in caplog.text


def test_verify_catches_an_engine_that_has_gone_wrong(fresh, fake_gpu, cli):
    assert cli("verify", "--bundle", fresh, "--backend", "tensorrt").code == 0
    fake_gpu.wrong_forms = {"hybrid"}
    done = cli("verify", "--bundle", fresh, "--backend", "tensorrt")
    assert done.code == 1 and "FAIL" in done.out
    with Runtime(fresh, "tensorrt") as runtime:
        assert_right(runtime.predict(IMAGE).probability)


def test_engines_are_reused_and_a_damaged_or_stale_one_is_built_again(fresh, fake_gpu, cli, monkeypatch, caplog):
    def builds():
        caplog.clear()
        with caplog.at_level("INFO", "imlvit_deploy"), Runtime(fresh, "tensorrt") as runtime:
            assert_right(runtime.predict(IMAGE).probability)
        return sum(message.endswith("hybrid engine for sm89") for message in caplog.messages)

    assert cli("build", "--bundle", fresh, "--target", "sm89").code == 0
    assert builds() == 0 and "Checking" in caplog.text
    assert builds() == 0 and "Checking" not in caplog.text
    engines(fresh)[0].write_bytes(b"damaged")
    assert builds() == 1
    monkeypatch.setattr("tensorrt_rtx.__version__", "99.0")
    assert builds() == 1 and "Checking" in caplog.text


def test_plain_tensorrt_gets_a_timing_cache_and_its_plan_goes_to_triton(fresh, fake_gpu, cli, monkeypatch, tmp_path):
    trt, logger = tensorrt_build.library("tensorrt-rtx")
    given = []

    class Builder(trt.Builder):
        """As `tensorrt` does, it builds for the GPU that is there."""

        def build_serialized_network(self, network, config):
            given.append(config.get_timing_cache() is not None)
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.SM89, 0)
            return super().build_serialized_network(network, config)

    monkeypatch.setattr(trt, "Builder", Builder)
    monkeypatch.setattr(tensorrt_build, "library", lambda name: (trt, logger))
    with pytest.warns(DeprecationWarning, match="Timing cache"), Runtime(fresh) as runtime:
        assert runtime.backend == "tensorrt"
    assert given == [True] * 3 and len(list(fresh.glob("engines/timing-*.cache"))) == 1
    assert cli("triton", "--bundle", fresh, "--output", tmp_path / "repo").code == 0
    assert (tmp_path / "repo/imlvit/1/model.plan").read_bytes() == engines(fresh)[0].read_bytes()
    assert 'platform: "tensorrt_plan"' in (tmp_path / "repo/imlvit/config.pbtxt").read_text()


def test_processes_that_start_together_build_once(fresh):
    code = "import sys, logging, pytest, tests.fake_gpu as fake; from imlvit_deploy import Runtime\n"
    code += "fake.install(pytest.MonkeyPatch()).graph_folders.append(sys.argv[1]); logging.basicConfig(level='INFO')\n"
    code += "Runtime(sys.argv[1], 'tensorrt').close()"
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: python("-c", code, fresh), range(3)))
    assert [run.returncode for run in runs] == [0, 0, 0], runs
    assert sorted(run.stderr.count("hybrid engine for sm89\n") for run in runs) == [0, 0, 1]


def test_predict_many_batches_by_graph_and_keeps_the_order(fake_gpu, tiny, tmp_path):
    fake_gpu.graph_folders.append(bundle := shutil.copytree(tiny, tmp_path / "tiny"))
    shapes = [(90, 60), (300, 300), (192, 192), (512, 10), (100, 400), (7, 7)]
    images = [picture(*shape, seed) for seed, shape in enumerate(shapes)]
    with Runtime(bundle, "tensorrt") as runtime:
        runtime.warm_up()
        fake_gpu.calls.clear()
        answers = list(runtime.predict_many(images))
        assert fake_gpu.calls["cuGraphLaunch"] == 4  # Two pairs, and two on their own.
    for image, answer in zip(images, answers, strict=True):
        assert_right(answer.probability, image, oracle_model("tiny-bn"))


def test_threads_share_the_gpu(gpu):
    images = [picture(50 + seed, 128 - seed, seed) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        for image, result in zip(images, list(pool.map(gpu.predict, images)), strict=True):
            assert_right(result.probability, image)


class ByDlpack:
    """Real DLPack capsules, from torch, over the fake's memory."""

    def __init__(self, array):
        self.tensor, self.streams = torch.from_numpy(array.content), []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        self.streams.append(stream)
        return self.tensor.__dlpack__()


@pytest.mark.parametrize("wrap", [lambda array: array, ByDlpack], ids=["array interface", "dlpack"])
@pytest.mark.parametrize("spare", [0, 212])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_device_memory_is_not_uploaded_or_changed(gpu, fake_gpu, wrap, spare, channels):
    pixels = IMAGE if channels == "rgb" else IMAGE[..., ::-1]
    frame = fake_gpu.array(pixels, spare)
    fake_gpu.copied.clear()
    assert_right(gpu.predict(wrap(frame), channels=channels).probability)
    assert fake_gpu.copied["up"] == 0 and np.array_equal(frame.content, pixels)


@pytest.mark.parametrize("raw", [False, True])
def test_the_low_level_calls_follow_the_callers_stream_and_do_not_wait(gpu, fake_gpu, raw):
    frame, output, stream = fake_gpu.array(0 * IMAGE, 20), fake_gpu.array(EMPTY, 48), caller_stream(fake_gpu)
    stream.add(lambda: np.copyto(frame.content, IMAGE))  # The caller's decoder, which has not run yet.
    fake_gpu.calls.clear()
    if raw:
        gpu.enqueue(frame.address, 70, 100, output.address, stream=stream.handle, image_pitch=320, output_pitch=448)
    else:
        gpu.predict_into(source := ByDlpack(frame), output, stream=stream)
        assert source.streams == [stream.handle]
    assert not output.content.any() and not any("Synchronize" in name for name in fake_gpu.calls)
    stream.run()
    assert_right(output.content)
    assert (fake_gpu.view(output.address + 400, 48) == 0xAB).all()


def test_the_stream_that_an_array_names_is_waited_for(gpu, fake_gpu):
    frame, stream = fake_gpu.array(0 * IMAGE), caller_stream(fake_gpu)
    frame.__cuda_array_interface__["stream"] = stream.handle
    stream.add(lambda: np.copyto(frame.content, IMAGE))
    assert_right(next(gpu.predict_many([frame])).probability)


def test_a_large_device_image_is_shrunk_like_any_other(gpu, fake_gpu):
    image = picture(150, 200)
    frame = fake_gpu.array(image[..., ::-1], 8)
    assert np.array_equal(gpu.predict(frame, channels="bgr").probability, gpu.predict(image).probability)
    with pytest.raises(InputError, match="resized"):
        gpu.predict_into(frame, fake_gpu.array(np.zeros((150, 200), np.float32)))


def test_wrong_device_memory_is_refused(gpu, runtime, fake_gpu):
    frame, output, planar = fake_gpu.array(IMAGE), fake_gpu.array(EMPTY), fake_gpu.array(IMAGE)
    planar.__cuda_array_interface__["strides"] = (100, 1, 7000)
    for cause, call in {
        "runs on the CPU": lambda: runtime.predict(frame),
        "Copy it to the host": lambda: runtime.enqueue(frame.address, 70, 100, output.address),
        "on GPU 1": lambda: gpu.predict(fake_gpu.array(IMAGE, gpu=1)),
        "another CUDA context": lambda: gpu.predict(fake_gpu.array(IMAGE, context=7)),
        "contiguous": lambda: gpu.predict(planar),
        "uint8": lambda: gpu.predict(ByDlpack(fake_gpu.array(IMAGE.astype(np.int16)))),
        "must be float32": lambda: gpu.predict_into(frame, fake_gpu.array(EMPTY[1:])),
        "For host memory": lambda: gpu.predict_into(IMAGE, output),
        "not GPU memory": lambda: gpu.enqueue(IMAGE.ctypes.data, 70, 100, output.address),
        "pitch of 100": lambda: gpu.enqueue(frame.address, 70, 100, output.address, image_pitch=100),
        "CUDA stream": lambda: gpu.predict_into(frame, output, stream="default"),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()
    assert_right(gpu.predict(frame).probability)


def test_it_joins_a_context_like_pycuda_autoinits(fake_gpu, micro):
    fake_gpu.graph_folders.append(micro)
    fake_gpu.stack.append(7)
    with Runtime(micro) as runtime, ThreadPoolExecutor(1) as pool:
        frame, output, stream = (
            fake_gpu.array(IMAGE, context=7),
            fake_gpu.array(EMPTY, context=7),
            caller_stream(fake_gpu),
        )
        pool.submit(runtime.predict_into, frame, output, stream=stream).result()
        stream.run()
    assert_right(output.content)
    assert fake_gpu.stack == [7]
    with pytest.raises(BackendError, match="autoprimaryctx"):
        Runtime(micro, "onnxruntime")


def test_it_recovers_from_running_out_of_memory(gpu, fake_gpu, micro):
    from tests.fake_gpu import RESULT

    held = set(fake_gpu.blocks), set(fake_gpu.live)
    fake_gpu.fail["cuMemAlloc"] = RESULT.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(BackendError, match=r"OUT_OF_MEMORY.*still usable"):
        Runtime(micro, "tensorrt")
    assert (set(fake_gpu.blocks), set(fake_gpu.live)) == held
    fake_gpu.calls.clear()
    gpu.predict(IMAGE)
    for function in set(fake_gpu.calls) - {"cuCtxPopCurrent"}:  # Every return code on the path is checked.
        fake_gpu.fail[function] = RESULT.CUDA_ERROR_OUT_OF_MEMORY
        with pytest.raises(BackendError, match=function):
            gpu.predict(picture(60, 60, 3))
        for _ in range(3):
            assert_right(gpu.predict(IMAGE).probability)


def test_it_says_when_it_cannot_recover(gpu, fake_gpu):
    fake_gpu.broken = True
    for _ in range(5):
        with pytest.raises(BackendError, match=r"ILLEGAL_ADDRESS.*restart the process"):
            gpu.predict(IMAGE)


def test_a_missing_gpu_index_is_an_error(fake_gpu, micro):
    with pytest.raises(BackendError, match="no GPU 5"):
        Runtime(micro, device="cuda:5")


def test_onnx_runtimes_own_fall_to_the_cpu_is_caught(fake_gpu, micro):
    with pytest.raises(BackendError, match="onnxruntime-cuda"):
        Runtime(micro, "onnxruntime")


def test_onnx_runtime_runs_on_our_buffers_and_stream(fresh, fake_gpu, monkeypatch):
    ort = import_onnxruntime()
    real = ort.InferenceSession

    class OnFakeGpu(real):
        def __init__(self, path, options, providers, **rest):
            super().__init__(path, options, [CPU], **rest)
            if providers != [CPU]:
                self.stream, self.queue = int(providers[0][1]["user_compute_stream"]), fake_gpu.network(Path(path))
                self.get_providers = lambda: [CUDA, CPU]

        def io_binding(self):
            bound = {}

            def bind(name, device_type, device_id, element_type, shape, buffer_ptr):
                bound[name] = buffer_ptr

            return SimpleNamespace(bind_input=bind, bind_output=bind, bound=bound)

        def run_with_iobinding(self, iobinding, run_options):
            self.queue(iobinding.bound["image"], iobinding.bound["probability"], self.stream)

    monkeypatch.setattr(ort, "InferenceSession", OnFakeGpu)
    fake_gpu.milliseconds = {"flash": 1}
    with Runtime(fresh, "onnxruntime") as runtime:
        assert_right(runtime.predict(IMAGE).probability)
        assert (runtime.backend, runtime.graphs.records[(128, 128), 1]["form"]) == ("onnxruntime-cuda", "flash")


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_other_precisions_build(cli, tmp_path, precision):
    from imlvit_deploy.export.writer import export

    pytest.importorskip("tensorrt_rtx")
    export(micro_checkpoint(), tmp_path / "bundle", precision, batch=2)
    assert cli("build", "--bundle", tmp_path / "bundle", "--target", "sm86").code == 0
    assert len(engines(tmp_path / "bundle")) == 2
    assert "sm89" in cli("build", "--bundle", tmp_path / "bundle", "--target", "sm90").err


def test_the_channel_swap_assembles(tmp_path):
    triton = pytest.importorskip("triton")
    (tmp_path / "swap.ptx").write_bytes(bgr.PTX.rstrip(b"\0"))
    command = [triton.knobs.nvidia.ptxas.path, "-arch=sm_90", tmp_path / "swap.ptx", "-o", tmp_path / "swap.cubin"]
    assert subprocess.run(command, cwd=ROOT).returncode == 0
