"""The runtime suite's models. TorchScript reads their source, so they stay within its subset of Python."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import qbench
from qbench import bench
from qbench.suites import workload

EMBEDDING, FEATURES = 32, 50


class DeepWide(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mu, self.sigma = (nn.Parameter(bench.random((1, FEATURES))) for _ in range(2))
        self.weight = nn.Parameter(bench.random((1, FEATURES + 1)) / 8)
        self.bias = nn.Parameter(bench.random((1,)))

    def forward(self, ad: torch.Tensor, user: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
        z = torch.clamp((wide + self.mu) * self.sigma, -10.0, 10.0)
        d = torch.bmm(ad, user.transpose(1, 2)).flatten(1)
        return torch.sigmoid(F.linear(torch.cat([d, z], 1), self.weight, self.bias))


class DeepWideByHand:
    """The same for one batch size, with each buffer allocated once: even the result's."""

    def __init__(self, model: DeepWide, batch: int) -> None:
        self.mu, self.sigma, self.weight, self.bias = model.mu, model.sigma, model.weight.t(), model.bias
        self.z, self.d = torch.empty(batch, FEATURES), torch.empty(batch, 1, 1)
        self.parts = [self.d.flatten(1), self.z]
        self.joined, self.result = torch.empty(batch, FEATURES + 1), torch.empty(batch, 1)

    def __call__(self, ad: torch.Tensor, user: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
        torch.add(wide, self.mu, out=self.z).mul_(self.sigma).clamp_(-10.0, 10.0)
        torch.bmm(ad, user.mT, out=self.d)
        torch.cat(self.parts, 1, out=self.joined)
        return torch.addmm(self.bias, self.joined, self.weight, out=self.result).sigmoid_()


class LeakyRelu(nn.Module):
    def forward(self, x: torch.Tensor, slope: float) -> torch.Tensor:
        x = F.leaky_relu(F.leaky_relu(F.leaky_relu(x, slope), slope), slope)
        return F.leaky_relu(F.leaky_relu(x, slope), slope)


class ConstantLeakyRelu(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.leaky_relu(F.leaky_relu(F.leaky_relu(x, 0.1), 0.1), 0.1)
        return F.leaky_relu(F.leaky_relu(x, 0.1), 0.1)


class SignedLog1p(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.sign(x) * torch.log1p(torch.abs(x))


class Long(nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        inner = torch.relu(torch.relu(a * c) * torch.relu(a * b))
        return torch.relu(c * torch.relu(inner * inner))


class LlamaMlp(nn.Module):
    def __init__(self, width: int, format_name: str) -> None:
        super().__init__()
        hidden = -(-8 * width // (3 * 256)) * 256  # as Llama has it: 1536 for 576, and 11008 for 4096
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.gate, self.up, self.down = (
            qbench.nn.QLinear(_weights(format_name, shape, turn))
            for turn, shape in enumerate([(hidden, width), (hidden, width), (width, hidden)])
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _weights(format_name: str, shape: tuple[int, int], turn: int) -> qbench.QTensor:
    """Gaussian weights, different for each turn."""
    raw = workload.random_weights(format_name, shape).raw
    return qbench.QTensor.from_bytes(np.roll(raw, turn, 0), format_name, shape)
