"""The whole model, with the authors' tensor names."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imlvit_deploy.model.config import MEAN, STD, ModelConfig
from imlvit_deploy.model.reference.encoder import Encoder
from imlvit_deploy.model.reference.head import Head
from imlvit_deploy.model.reference.pyramid import Pyramid


class ImlVit(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder_net = Encoder(config)
        self.featurePyramid_net = Pyramid(config)
        self.predict_head = Head(config)

    def forward(self, canvas: Tensor) -> Tensor:
        """A normalised (batch, 3, canvas, canvas) input to (batch, 1, canvas, canvas) logits."""
        logits = self.predict_head(self.featurePyramid_net(self.encoder_net(canvas)))
        return F.interpolate(logits, size=canvas.shape[-2:], mode="bilinear", align_corners=False)

    def prepare(self, images: Tensor) -> Tensor:
        """Put (batch, height, width, 3) uint8 RGB in the top left of a black canvas, and only then normalise."""
        _, height, width, _ = images.shape
        weight = self.encoder_net.pos_embed
        canvas = F.pad(images.to(weight.device), (0, 0, 0, self.config.canvas - width, 0, self.config.canvas - height))
        canvas = canvas / 255
        canvas = (canvas - canvas.new_tensor(MEAN)) / canvas.new_tensor(STD)  # (batch, canvas, canvas, 3)
        return canvas.permute(0, 3, 1, 2).to(weight.dtype)  # (batch, 3, canvas, canvas)

    @torch.inference_mode()
    def predict(self, image: np.ndarray) -> np.ndarray:
        """The probability of each pixel of an RGB image that fits the canvas."""
        logits = self(self.prepare(torch.tensor(np.ascontiguousarray(image))[None]))
        return logits.float().sigmoid()[0, 0, : image.shape[0], : image.shape[1]].contiguous().cpu().numpy()
