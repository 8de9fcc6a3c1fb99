"""The training loss with edge supervision."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from imlvit_deploy.model.edges import edge_band


class Loss(NamedTuple):
    total: Tensor
    edge: Tensor


def edge_loss(logits: Tensor, truths: Sequence[np.ndarray], band_width: int = 7, edge_weight: float = 20) -> Loss:
    """Cross entropy over the canvas, plus a weighted share for the edge band. Each truth has its image's size."""
    truth, band = torch.zeros_like(logits), torch.zeros_like(logits)
    for index, mask in enumerate(truths):
        height, width = mask.shape
        truth[index, 0, :height, :width] = torch.from_numpy(mask > 0)
        band[index, 0, :height, :width] = torch.from_numpy(edge_band(mask, band_width))
    edge = edge_weight * F.binary_cross_entropy_with_logits(logits, truth, weight=band)
    return Loss(F.binary_cross_entropy_with_logits(logits, truth) + edge, edge)
