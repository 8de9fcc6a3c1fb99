"""Parity at full size with trained encoders from Hugging Face, under a seeded pyramid and head.

They detect nothing, but their activations are a trained ViT's, which seeded weights' are not.
"""

import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from benchmarks import record
from imlvit_deploy import ParityError
from imlvit_deploy.export.writer import export
from imlvit_deploy.model.config import DEPTH, ModelConfig
from imlvit_deploy.model.reference.checkpoint import Checkpoint, model_from
from imlvit_deploy.model.reference.sources import standin

SAM_NAMES = {"layers.": "blocks.", "layer_norm": "norm", "mlp.lin": "mlp.fc", "projection": "proj"}
MAE_NAMES = {"norm1": "layernorm_before", "norm2": "layernorm_after", "attn.proj": "attention.output.dense"}
MAE_NAMES |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}


def sam() -> dict[str, Tensor]:
    encoder = {}
    for key, value in load_file(hf_hub_download("facebook/sam-vit-base", "model.safetensors")).items():
        if key.startswith("vision_encoder.") and "neck" not in key:
            for theirs, ours in SAM_NAMES.items():
                key = key.replace(theirs, ours)
            encoder[key.removeprefix("vision_encoder.")] = value
    table = torch.nn.functional.adaptive_avg_pool2d(encoder["pos_embed"].permute(0, 3, 1, 2), 14).flatten(2).mT
    return encoder | {"pos_embed": torch.cat([table[:, :1], table], 1)}


def mae() -> dict[str, Tensor]:
    """It has no relative positions, so the seeded ones stay."""
    source = load_file(hf_hub_download("facebook/vit-mae-base", "model.safetensors"))
    encoder = {"pos_embed": source["vit.embeddings.position_embeddings"]}
    for part in ("weight", "bias"):
        encoder[f"patch_embed.proj.{part}"] = source[f"vit.embeddings.patch_embeddings.projection.{part}"]
        for block in range(DEPTH):
            layer = f"vit.encoder.layer.{block}"
            encoder |= {
                f"blocks.{block}.{ours}.{part}": source[f"{layer}.{theirs}.{part}"]
                for ours, theirs in MAE_NAMES.items()
            }
            thirds = [source[f"{layer}.attention.attention.{name}.{part}"] for name in ("query", "key", "value")]
            encoder[f"blocks.{block}.attn.qkv.{part}"] = torch.cat(thirds)
    return encoder


def main() -> None:
    figures: dict[str, object] = {}
    for encoder in (sam, mae):
        trained = {f"encoder_net.{key}": value for key, value in encoder().items()}
        checkpoint = Checkpoint(
            model_from(standin(ModelConfig()).state_dict() | trained), encoder.__name__, standin=True
        )
        for precision in ("fp16", "bf16"):
            name = f"{checkpoint.name}-{precision}"
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    figures[name] = export(checkpoint, Path(scratch, name), precision).parity
                except ParityError as error:
                    figures[name] = str(error)
            print(name, figures[name], flush=True)
    record("precision", figures)


if __name__ == "__main__":
    main()
