"""The whole chain on a model that detects: train a tiny IML-ViT on generated splices, export it, evaluate it.

Each generated photo carries a faint 2x2 pattern, as demosaicing leaves in a real one. A spliced region comes from a
photo without it. The model learns that trace, and would find nothing in real photos.
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks import DOCS, record
from imlvit_deploy import Runtime
from imlvit_deploy.bundle.manifest import MODEL
from imlvit_deploy.commands.evaluate.dataset import read_dataset
from imlvit_deploy.commands.evaluate.metrics import score, totals
from imlvit_deploy.commands.evaluate.run import Comparison, evaluate
from imlvit_deploy.export.rounding import Rounded
from imlvit_deploy.export.writer import export
from imlvit_deploy.images.overlay import encode, overlay, side_by_side
from imlvit_deploy.images.synthetic import synthetic_photo
from imlvit_deploy.model.config import ModelConfig
from imlvit_deploy.model.reference.checkpoint import load_checkpoint
from imlvit_deploy.model.reference.loss import edge_loss
from imlvit_deploy.model.reference.model import ImlVit
from imlvit_deploy.runtime.reference import Reference
from imlvit_deploy.system.files import write_atomically

CONFIG = ModelConfig(canvas=224, width=96, channels=32)
SIDE = CONFIG.canvas
TRACE = np.tile(np.array([[[4, -4, 0], [-4, 4, -4]], [[0, 4, 4], [0, -4, 0]]]), (SIDE // 2, SIDE // 2, 1))
BATCH = 8
FRESH_SEEDS = 10**6  # Training never gets this far.
TAMPERED, AUTHENTIC = 200, 50


def splice(seed: int, tampered: bool = True) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    radii = random.uniform(25, 65) * random.uniform(0.7, 1.3, len(angles))
    corners = random.uniform(45, SIDE - 45, 2) + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    truth = cv2.fillPoly(np.zeros((SIDE, SIDE), np.uint8), [corners.astype(np.int32)], (int(tampered),)) > 0
    host = (synthetic_photo(SIDE, SIDE, 2 * seed) + TRACE).clip(0, 255).astype(np.uint8)
    return np.where(truth[..., None], synthetic_photo(SIDE, SIDE, 2 * seed + 1), host), truth


def train(steps: int) -> ImlVit:
    torch.manual_seed(0)
    model = ImlVit(CONFIG).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        images, truths = zip(*(splice(step * BATCH + index, index > 0) for index in range(BATCH)), strict=True)
        loss = edge_loss(model(model.prepare(torch.from_numpy(np.stack(images)))), truths).total
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps
    start = time.perf_counter()
    model = train(steps)
    seconds = time.perf_counter() - start
    fresh = [splice(FRESH_SEEDS + index, index < TAMPERED) for index in range(TAMPERED + AUTHENTIC)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.save({"model": model.state_dict(), "feed": "pad"}, folder / "splices.pth")
        export(load_checkpoint(folder / "splices.pth"), folder / "bundle", "fp16")
        for index, (image, truth) in enumerate(fresh):
            write_atomically(folder / f"Tp/{index}.png", encode(image, ".png"))
            write_atomically(folder / f"Gt/{index}_gt.png", encode(truth * np.uint8(255), ".png"))
        with Runtime(folder / "bundle") as runtime:
            report = evaluate(runtime, read_dataset(folder), Comparison(Reference(runtime.bundle)))
            image, truth = fresh[0]
            heat = overlay(image, runtime.predict(image).probability)
        graph = Rounded(folder / "bundle" / MODEL)
        rounded = totals([score(graph.run(image), truth) for image, truth in fresh])
    panels = {"Generated splice": image, "Truth": np.dstack([truth * np.uint8(255)] * 3), "Tiny demo model": heat}
    write_atomically(DOCS / "splice.jpg", encode(side_by_side(panels), ".jpg"))
    deployed = {key: report[key] for key in (*rounded, "backend", "precision", "counts")}
    figures = {"reference": report["reference"], "deployed": deployed, "fp16_rounding": rounded}
    record("splices", {"steps": steps, "training_seconds": seconds} | figures)
    f1 = {name: scores["f1"] for name, scores in figures.items()}
    print(f1)
    if f1["reference"] <= 0.8 or max(f1.values()) - min(f1.values()) > 0.002:
        raise SystemExit("The F1 must be above 0.8, and deployment may change it by at most 0.002.")


if __name__ == "__main__":
    main()
