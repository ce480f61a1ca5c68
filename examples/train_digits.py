"""Train `digits.onnx`, a small convolutional classifier of handwritten digits, and save `digits.in.npz`.

The images are the UCI "Optical Recognition of Handwritten Digits" data set, as scikit-learn ships it.
Needs `pip install torch scikit-learn onnx`, and a few seconds.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

EXAMPLES_DIRECTORY = Path(__file__).parent
TEST_SET_SIZE = 300


def build_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2))


def train_network(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    network = nn.Sequential(
        build_conv_block(1, 16), build_conv_block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 2 * 2, 10)
    )
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    for _ in range(20):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    return network.append(nn.Softmax(dim=1)).eval()


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    network = train_network(images[:-TEST_SET_SIZE], labels[:-TEST_SET_SIZE])
    images, labels = images[-TEST_SET_SIZE:], labels[-TEST_SET_SIZE:]
    accuracy = (network(images).argmax(1) == labels).float().mean()
    print(f"accuracy on {TEST_SET_SIZE} held-out images: {accuracy:.1%}")

    sample_images = torch.stack([images[labels == digit][0] for digit in range(10)])
    np.savez_compressed(EXAMPLES_DIRECTORY / "digits.in.npz", images=sample_images.numpy())
    torch.onnx.export(
        network, (sample_images,), EXAMPLES_DIRECTORY / "digits.onnx",
        input_names=["images"], output_names=["probabilities"],
        dynamic_axes={"images": {0: "batch"}, "probabilities": {0: "batch"}}, opset_version=17, dynamo=False,
    )  # fmt: skip


if __name__ == "__main__":
    main()
