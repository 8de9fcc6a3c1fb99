"""The prediction head: one logit for each pixel of the finest level."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imlvit_deploy.model.config import LEVELS, ModelConfig
from imlvit_deploy.model.reference.pyramid import ChannelNorm


class Head(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        channels = config.channels
        self.linear_fuse = nn.Conv2d(LEVELS * channels, channels, 1)
        self.norm = {
            "BN": nn.BatchNorm2d(channels),
            "IN": nn.InstanceNorm2d(channels, affine=True, track_running_stats=True),
            "LN": ChannelNorm(channels),
        }[config.head_norm]
        self.dropout = nn.Dropout(0.5)
        self.linear_predict = nn.Conv2d(channels, 1, 1)

    def forward(self, levels: list[Tensor]) -> Tensor:
        size = levels[0].shape[-2:]
        resized = [F.interpolate(level, size=size, mode="bilinear", align_corners=False) for level in levels]
        fused = self.linear_fuse(torch.cat(resized, dim=1))  # (batch, channels, canvas / 4, canvas / 4)
        return self.linear_predict(self.dropout(self.norm(fused)))
