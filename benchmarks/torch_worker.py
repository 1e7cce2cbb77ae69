"""PyTorch's float training step, on a copy of a Keras network. `step_time.py` starts this.

It reads the network's layers as one line of JSON. For each further line, which holds a number of
steps, it trains that many and prints their times.
"""

import json
import sys
import time

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Sum(nn.Module):
    def forward(self, first, second):
        return first + second


def module_for(kind, options, channels, is_padded):
    """PyTorch pads within a convolution or a pool, where Keras has a layer for it."""
    if kind in ("Conv2D", "DepthwiseConv2D"):
        size = options["kernel_size"][0]
        return nn.Conv2d(
            channels,
            options.get("filters", channels),
            size,
            options["strides"][0],
            size // 2 if is_padded or options["padding"] == "same" else 0,
            groups=1 if kind == "Conv2D" else channels,
            bias=False,  # batch normalization follows each
        )
    return {
        "Activation": nn.ReLU,
        "Add": Sum,
        "BatchNormalization": lambda: nn.BatchNorm2d(channels),
        "Dense": lambda: nn.Linear(channels, options["units"]),
        "GlobalAveragePooling2D": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        "MaxPooling2D": lambda: nn.MaxPool2d(3, 2, 1),
        "ReLU": nn.ReLU,
        "ZeroPadding2D": nn.Identity,
    }[kind]()


class Network(nn.Module):
    def __init__(self, layers):
        super().__init__()
        kinds = [None, *(layer["kind"] for layer in layers)]
        self.sources = [layer["sources"] for layer in layers]
        self.last_reader = {x: i for i, sources in enumerate(self.sources, 1) for x in sources}
        self.steps = nn.ModuleList(
            module_for(
                x["kind"], x["options"], x["channels"], kinds[x["sources"][0]] == "ZeroPadding2D"
            )
            for x in layers
        )

    def forward(self, x):
        values = {0: x}
        for index, (step, sources) in enumerate(zip(self.steps, self.sources, strict=True), 1):
            values[index] = step(*(values[source] for source in sources))
            values = {k: v for k, v in values.items() if k == index or self.last_reader[k] > index}
        return values[index]


def main():
    job = json.loads(input())
    network = Network(job["layers"]).to(DEVICE, memory_format=torch.channels_last)
    x = torch.rand(job["shape"], device=DEVICE).permute(0, 3, 1, 2)
    y = torch.zeros(len(x), dtype=torch.long, device=DEVICE)
    optimizer = torch.optim.SGD(network.parameters(), 1e-4, momentum=0.9)

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(x), y)
        loss.backward()
        optimizer.step()
        loss.item()  # which waits for a GPU
        return time.perf_counter() - start

    for line in sys.stdin:
        print(json.dumps([step() for _ in range(int(line))]), flush=True)


if __name__ == "__main__":
    main()
