"""Full-size models with a trained encoder from Hugging Face, under a seeded pyramid and head.

They detect nothing, but their activations are a trained ViT's, which seeded weights' are not.
"""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.photos import landscape
from imlvit_deploy.bundle.parity import TYPICAL_DEVIATION, TYPICAL_MEAN
from imlvit_deploy.export.probes import answer
from imlvit_deploy.model.config import DEPTH, ModelConfig, Size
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


ENCODERS = {"sam": sam, "mae": mae}


def centred(name: str) -> Checkpoint:
    """The head is shifted and scaled until it flags about a quarter of a photo. As seeded it would be saturated."""
    trained = {f"encoder_net.{key}": value for key, value in ENCODERS[name]().items()}
    model = model_from(standin(ModelConfig()).state_dict() | trained)
    photo = landscape(Size(683, 1024))
    logits = answer(model, photo).logits[: photo.shape[0] // 4, : photo.shape[1] // 4]
    gain, last = TYPICAL_DEVIATION / float(logits.std()), model.predict_head.linear_predict
    last.weight *= gain
    last.bias.copy_(TYPICAL_MEAN + gain * (last.bias - float(logits.mean())))
    return Checkpoint(model, name, standin=True)
