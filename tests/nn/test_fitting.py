import pytest
import torch

from qbench._calibration.fitting import Inputs, Sample


def share_made_up(tokens):
    """The quantized model's inputs are a fifth too small, so exact weights would be a quarter larger."""
    random = torch.Generator().manual_seed(0)
    exact, weights = torch.randn(tokens, 32, generator=random), torch.randn(32, 32, generator=random)
    packed, _ = Inputs([Sample(0.8 * exact, exact)]).fit(weights, "q8_0")
    growth = (torch.as_tensor(packed.dequantize()) * weights).sum() / weights.square().sum() - 1
    return float(growth) / 0.25


def test_more_tokens_make_up_for_more_of_the_earlier_errors():
    few, default, many = map(share_made_up, (4096, 16384, 65536))
    assert few == pytest.approx(default, rel=0.05)
    assert 0.2 < default < many / 1.5 < 1 / 1.5
