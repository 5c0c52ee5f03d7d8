"""ResNet-18 for small images, and ResNet-50, in plain torch."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn


def resnet18(classes: int, width: int = 64) -> nn.Module:
    """With the stem that is usual for CIFAR-10, which keeps the image's size."""
    return _resnet([_convolution(3, width, 3), nn.ReLU()], _basic, [2, 2, 2, 2], width, classes)


def resnet50(classes: int, width: int = 64) -> nn.Module:
    stem = [_convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    return _resnet(stem, _bottleneck, [3, 4, 6, 3], width, classes)


class _Block(nn.Module):
    def __init__(self, layers: list[nn.Module], inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.residual, self.outputs = nn.Sequential(*layers), outputs
        keeps_shape = stride == 1 and inputs == outputs
        self.shortcut = nn.Identity() if keeps_shape else _convolution(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.residual(images) + self.shortcut(images)).relu_()


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _basic(inputs: int, width: int, stride: int) -> _Block:
    first, second = _convolution(inputs, width, 3, stride), _convolution(width, width, 3)
    return _Block([first, nn.ReLU(inplace=True), second], inputs, width, stride)


def _bottleneck(inputs: int, width: int, stride: int) -> _Block:
    layers = [_convolution(inputs, width, 1), nn.ReLU(inplace=True)]
    layers += [_convolution(width, width, 3, stride), nn.ReLU(inplace=True)]
    return _Block([*layers, _convolution(width, 4 * width, 1)], inputs, 4 * width, stride)


def _resnet(
    stem: list[nn.Module],
    make_block: Callable[[int, int, int], _Block],
    depths: Sequence[int],
    width: int,
    classes: int,
) -> nn.Module:
    blocks, channels = [], width
    for stage, depth in enumerate(depths):
        for place in range(depth):
            blocks.append(make_block(channels, width << stage, 2 if stage and not place else 1))
            channels = blocks[-1].outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(*stem, *blocks, *head)
