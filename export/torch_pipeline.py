"""The runtime between two torch stages on one stream. No pixel leaves the GPU.

Usage: python export/torch_pipeline.py BUNDLE IMAGE
"""

import sys

import torch

from imlvit_deploy import Runtime
from imlvit_deploy.images.read import read_photo

bundle, path = sys.argv[1:]
stream = torch.cuda.Stream()
with Runtime(bundle, device="cuda") as runtime, torch.cuda.stream(stream):
    frame = torch.tensor(read_photo(path).pixels, device="cuda")  # Stands for your decoder.
    probability = torch.empty(frame.shape[:2], device="cuda")
    runtime.predict_into(frame, probability, stream=stream)  # Returns at once.
    flagged = (probability > 0.5).float().mean()  # Queued behind it.
    print(f"{flagged.item():.4f}")  # The first wait.
