"""The runtime inside a PyCUDA pipeline: its context, its stream, its arrays, and an OpenCV frame in BGR.

Usage: python export/pycuda_pipeline.py BUNDLE IMAGE
"""

import sys

import cv2
import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  (pycuda.autoinit works too, with a TensorRT back end.)
from pycuda import driver, gpuarray

from imlvit_deploy import Runtime

bundle, path = sys.argv[1:]
pixels = cv2.imread(path, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
if pixels is None:
    sys.exit(f"Can't read {path}")
stream = driver.Stream()
with Runtime(bundle, device="cuda") as runtime:  # Made after the context, so that it joins it.
    frame = gpuarray.to_gpu_async(pixels, stream=stream)
    probability = gpuarray.empty(frame.shape[:2], np.float32)
    runtime.predict_into(frame, probability, stream=stream, channels="bgr")  # Returns at once.
    result = probability.get_async(stream=stream)
    stream.synchronize()
    print(f"{(result > 0.5).mean():.4f}")
