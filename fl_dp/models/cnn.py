"""The small convolutional network that DP-SGD is usually tried on, as in Opacus's MNIST example."""

from torch import Tensor, nn

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}
_LEAST_SIDE = 16  # of a smaller image, the last pooling would leave no pixel


class Cnn(nn.Module):
    """Two convolutions and two dense layers, which have 26,010 weights on MNIST.

    An image is (channels, height, width) or (height, width).
    """

    def __init__(self, in_shape: tuple[int, ...], out_features: int, activation: str) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ValueError(f"model.activation is {activation!r}; use relu or tanh")
        if len(in_shape) not in (2, 3) or min(in_shape[-2:]) < _LEAST_SIDE:
            raise ValueError(
                f"it takes images of (channels, height, width), at least {_LEAST_SIDE} pixels a "
                "side, as dataset=mnist or arrays can give"
            )
        self.image = (1, *in_shape)[-3:]  # one channel, if the image names none
        nonlinearity = _ACTIVATIONS[activation]
        channels, height, width = self.image
        self.features = nn.Sequential(
            nn.Conv2d(channels, 16, 8, stride=2, padding=3),
            nonlinearity(),
            nn.MaxPool2d(2, 1),
            nn.Conv2d(16, 32, 4, stride=2),
            nonlinearity(),
            nn.MaxPool2d(2, 1),
            nn.Flatten(),
        )
        flat_size = 32 * _side_after(height) * _side_after(width)
        self.head = nn.Sequential(
            nn.Linear(flat_size, 32), nonlinearity(), nn.Linear(32, out_features)
        )

    def forward(self, images: Tensor) -> Tensor:
        """Compute the (rows, outputs) scores of a batch of images."""
        return self.head(self.features(images.reshape(-1, *self.image)))


def _side_after(pixels: int) -> int:
    """Return how many pixels of an image's side are left after the convolutions and poolings."""
    return (pixels // 2 - 5) // 2
