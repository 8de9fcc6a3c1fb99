import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from imlvit_deploy.cuda.driver import Cuda
from imlvit_deploy.system import nvidia
from imlvit_deploy.system.nvidia import Driver, Gpu, driver_version, nvidia_driver


@pytest.fixture
def fake_driver(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library = tmp_path / "driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("fake_driver.c")], check=True)
    monkeypatch.setattr(nvidia, "LIBRARY", str(library))
    monkeypatch.setenv("FAKE_GPUS", "2")
    return ctypes.CDLL(library)


def test_the_probe_reads_the_driver_and_each_gpu(fake_driver, monkeypatch):
    assert nvidia_driver() == Driver(12080, (Gpu("Fake 0", "sm89"), Gpu("Fake 1", "sm120")))
    assert nvidia_driver().cuda == "CUDA 12.8"
    monkeypatch.setenv("FAKE_GPUS", "0")
    assert nvidia_driver() == Driver(12080, ())


def test_asking_for_the_version_does_not_start_cuda(fake_driver):
    assert driver_version() == 12080
    assert fake_driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != nvidia.SUCCESS


def test_a_machine_without_the_library_has_no_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "LIBRARY", str(tmp_path / "absent.so"))
    assert nvidia_driver() is None and driver_version() is None


def test_the_attribute_numbers_are_cudas():
    attributes = pytest.importorskip("cuda.bindings.driver").CUdevice_attribute
    assert attributes(nvidia.CAPABILITY_MAJOR).name == "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR"
    assert attributes(nvidia.CAPABILITY_MINOR).name == "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR"


@pytest.mark.gpu
def test_the_probe_agrees_with_cuda_bindings():
    cuda, driver = Cuda(0), nvidia_driver()
    assert (driver.version, driver.gpus[0]) == (cuda.driver_version, (cuda.name, cuda.architecture))
