"""The simple feature pyramid: five scales from the encoder's one."""

from torch import Tensor, nn

from imlvit_deploy.model.config import EPS, ModelConfig


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel of a (batch, channels, height, width) map."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=EPS)

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x.permute(0, 2, 3, 1))  # (batch, height, width, channels)
        return x.permute(0, 3, 1, 2)  # (batch, channels, height, width)


class ConvNorm(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        self.norm = ChannelNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(super().forward(x))


class Pyramid(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, channels = config.width, config.channels

        def double(inputs: int) -> nn.Module:
            return nn.ConvTranspose2d(inputs, inputs // 2, 2, stride=2)

        def ending(inputs: int) -> list[nn.Module]:
            return [ConvNorm(inputs, channels, 1), ConvNorm(channels, channels, 3)]

        self.simfp_2 = nn.Sequential(
            double(width), ChannelNorm(width // 2), nn.GELU(), double(width // 2), *ending(width // 4)
        )
        self.simfp_3 = nn.Sequential(double(width), *ending(width // 2))
        self.simfp_4 = nn.Sequential(*ending(width))
        self.simfp_5 = nn.Sequential(nn.MaxPool2d(2), *ending(width))

    def forward(self, x: Tensor) -> list[Tensor]:
        """The levels, finest first."""
        levels = [self.simfp_2(x), self.simfp_3(x), self.simfp_4(x), self.simfp_5(x)]
        return [*levels, levels[-1][..., ::2, ::2]]
