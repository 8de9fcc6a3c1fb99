"""Moving images through a GPU, against the fake one, with engines that tensorrt-rtx really builds."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imlvit_deploy import BackendError, InputError, Runtime
from imlvit_deploy.backends.chain import lay_out
from imlvit_deploy.bundle.manifest import Port
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.cuda import bgr
from tests.support import ROOT, micro_checkpoint, oracle_model, picture

MODEL = micro_checkpoint().model
IMAGE = picture(70, 100)
EMPTY = np.zeros((70, 100), np.float32)


def assert_right(probability, image=IMAGE, model=MODEL):
    assert Parity.between(probability, model.predict(image)).largest < 0.01


@pytest.fixture
def gpu(fake_gpu, micro):
    fake_gpu.graph_folders.append(micro)
    fake_gpu.milliseconds = {"kernel": 1}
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


def test_predict_many_batches_by_graph_and_keeps_the_order(fake_gpu, tiny, tmp_path):
    fake_gpu.graph_folders.append(bundle := shutil.copytree(tiny, tmp_path / "tiny"))
    fake_gpu.milliseconds = {"kernel": 1}
    shapes = [(90, 60), (400, 400), (192, 192), (512, 385), (100, 400), (7, 7)]
    images = [picture(*shape, seed) for seed, shape in enumerate(shapes)]
    with Runtime(bundle, "tensorrt") as runtime:
        for _ in range(2):  # The first time loads the graphs.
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
        Runtime(micro, "onnxruntime-cuda")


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


def test_the_channel_swap_assembles(tmp_path):
    triton = pytest.importorskip("triton")
    (tmp_path / "swap.ptx").write_bytes(bgr.PTX.rstrip(b"\0"))
    command = [triton.knobs.nvidia.ptxas.path, "-arch=sm_90", tmp_path / "swap.ptx", "-o", tmp_path / "swap.cubin"]
    assert subprocess.run(command, cwd=ROOT).returncode == 0


@pytest.mark.parametrize(("spoiled", "graph_launches"), [(2, 1), (3, 0)])
def test_a_capture_that_the_host_program_spoils_is_made_again_or_done_without(
    gpu, fake_gpu, micro, spoiled, graph_launches
):
    fake_gpu.spoiled_captures = spoiled
    with Runtime(micro, "tensorrt") as runtime:
        fake_gpu.calls.clear()
        assert_right(runtime.predict(IMAGE).probability)
    assert fake_gpu.calls["cuGraphLaunch"] == graph_launches


def test_a_torch_tensor_is_read_without_dlpack_and_after_its_own_stream(gpu, fake_gpu, monkeypatch):
    class OnAnotherGpu(torch.Tensor):
        is_cuda = True

        def __dlpack__(self, **_):
            raise BufferError("Can't export tensors on a different CUDA device index")

    frame, producer = fake_gpu.array(0 * IMAGE, 20), caller_stream(fake_gpu)
    producer.add(lambda: np.copyto(frame.content, IMAGE))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=producer.handle))
    assert_right(gpu.predict(torch.from_numpy(frame.content).as_subclass(OnAnotherGpu)).probability)


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(1, 4)), min_size=1, max_size=12))
def test_tensors_that_are_alive_together_never_share_memory(tensors):
    """Each has a size, and is read this many steps after it was written."""
    ports = [Port(str(index), "uint8", (size,)) for index, (size, _) in enumerate(tensors)]
    last = [index + life for index, (_, life) in enumerate(tensors)]
    steps = [
        SimpleNamespace(
            inputs=[port for port, end in zip(ports, last, strict=True) if end == step], outputs=ports[step : step + 1]
        )
        for step in range(max(last) + 1)
    ]
    offsets, total = lay_out(SimpleNamespace(steps=steps))
    for step in range(len(steps)):
        spans = sorted(
            (offsets[port.name], port.nbytes) for index, port in enumerate(ports) if index <= step <= last[index]
        )
        assert all(start + size <= after for (start, size), (after, _) in pairwise([*spans, (total, 0)]))
