"""The deploy model: the reference's function, rewritten exactly. One instance serves every image size and runtime."""

import torch
from torch import Tensor, nn

from imlvit_deploy.model.config import LOGIT_STRIDE, Size
from imlvit_deploy.model.deploy.attention import Attend, StaticWindows, crop_grid
from imlvit_deploy.model.deploy.decoder import Pyramid, resize, rewrite_head
from imlvit_deploy.model.deploy.encoder import Encoder
from imlvit_deploy.model.reference.model import ImlVit


class DeployModel(nn.Module):
    """`front`, `middle` and `back` in turn. The middle holds most of the weights and is the same for every size."""

    def __init__(self, source: ImlVit) -> None:
        super().__init__()
        with torch.no_grad():
            self.encoder_net = Encoder(source.encoder_net, source.config)
            self.featurePyramid_net = Pyramid(source.featurePyramid_net)
            self.predict_head = rewrite_head(source.predict_head)
        self.attend: Attend = StaticWindows()
        self.eval()

    def front(self, image: Tensor) -> Tensor:
        return self.encoder_net.front(image, self.attend)

    def middle(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder_net.middle(tokens, self.attend)

    def back(self, residual: Tensor, qkv: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """(batch, height, width) probabilities, and the head's logits, which cover them at a quarter of the scale."""
        tokens = self.encoder_net.back(residual, qkv, size, self.attend)
        logits = self.predict_head(self.featurePyramid_net(tokens))  # (batch, 1, rows, columns)
        rows, columns = logits.shape[2:]
        height, width = LOGIT_STRIDE * rows, LOGIT_STRIDE * columns
        resized = resize(logits, height, width).reshape(-1, height, width)
        return crop_grid(resized, *size).sigmoid(), logits.reshape(-1, rows, columns)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """`image` is (batch, height, width, 3) uint8 RGB, the top left of a black canvas."""
        return self.back(*self.middle(self.front(image)), Size(*image.shape[1:3]))
