"""The deploy model: the reference's function, rewritten exactly. One instance serves every image size and runtime."""

import torch
from torch import Tensor, nn

from imlvit_deploy.model.deploy.attention import Attend, StaticWindows, crop_grid
from imlvit_deploy.model.deploy.decoder import Pyramid, resize, rewrite_head
from imlvit_deploy.model.deploy.encoder import Encoder
from imlvit_deploy.model.reference.model import ImlVit

LOGIT_STRIDE = 4


class DeployModel(nn.Module):
    def __init__(self, source: ImlVit) -> None:
        super().__init__()
        with torch.no_grad():
            self.encoder_net = Encoder(source.encoder_net, source.config)
            self.featurePyramid_net = Pyramid(source.featurePyramid_net)
            self.predict_head = rewrite_head(source.predict_head)
        self.attend: Attend = StaticWindows()
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        """(batch, height, width, 3) uint8 RGB, the top left of a black canvas, to (batch, height, width) fp32."""
        logits = self.predict_head(self.featurePyramid_net(self.encoder_net(image, self.attend)))
        height, width = (LOGIT_STRIDE * side for side in logits.shape[2:])
        return crop_grid(resize(logits, height, width).reshape(-1, height, width), *image.shape[1:3]).sigmoid()
