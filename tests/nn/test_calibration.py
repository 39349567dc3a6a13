"""`quantize_module(calibration=)`, against the float module's outputs on other inputs."""

import copy
import threading
import warnings

import pytest
import torch
from family_models import family_model
from tiny_models import nmse
from torch import nn

from qbench.nn import QLinear, quantize_module
from qbench.nn._modules.model_layers import QExperts


def correlated(*shape, seed):
    mixing = torch.randn(8, shape[-1], generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    return torch.randn(*shape[:-1], 8, generator=random) @ mixing + torch.randn(shape, generator=random) / 2


def tokens(*shape, seed):
    return torch.randint(24, shape, generator=torch.Generator().manual_seed(seed))


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Dropout(), nn.Linear(96, 32)).eval()


@torch.no_grad()
def gain(model, batches, run):
    """The error with calibration, over that without."""
    errors = [
        nmse(run(quantize_module(copy.deepcopy(model), "q4_0", calibration=given)), run(model))
        for given in (batches, None)
    ]
    return errors[0] / errors[1]


def packed_bytes(model):
    return [each.weight.to_bytes() for each in model.modules() if isinstance(each, QLinear | QExperts)]


def test_a_plain_module():
    batches = (correlated(256, 64, seed=seed) for seed in (1, 2))
    assert gain(perceptron(), batches, lambda model: model(correlated(256, 64, seed=3))) < 0.3


def test_torch_s_encoder_layer_which_may_go_around_its_linears():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval()
    batches, other = [(correlated(8, 64, 64, seed=1),)], correlated(4, 64, 64, seed=2)
    with warnings.catch_warnings(action="ignore"):  # attention's own matrices stay in floats
        assert gain(layer, batches, lambda model: model(other)) < 0.5
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.filterwarnings("ignore:some layers")
@pytest.mark.parametrize("name", ["llama", "phi3_short", "gpt_oss"])
def test_language_models_with_a_tied_head_and_with_experts(name):
    batches = [{"input_ids": tokens(8, 64, seed=seed)} for seed in (1, 2)]
    assert gain(family_model(name), batches, lambda model: model(tokens(8, 64, seed=3)).logits) < 0.7


def test_a_later_layer_gains_from_the_earlier_one_s_error_what_its_own_rounding_loses():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 32)), correlated(1024, 64, seed=1)
    with warnings.catch_warnings(action="ignore"):
        packed = quantize_module(copy.deepcopy(model), "q4_0", precision="float", calibration=[x])
    with torch.no_grad():
        assert nmse(packed(x), model(x)) < 1.1 * nmse(model[1](packed[0](x)), model(x))


@pytest.mark.filterwarnings("ignore:some layers")
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_padding_does_not_count(name):
    ids, mask = tokens(8, 64, seed=1), (torch.arange(64) < 48).expand(8, -1)
    found = [
        packed_bytes(quantize_module(family_model(name), "q4_0", calibration=[batch]))
        for batch in ({"input_ids": ids.where(mask, pad), "attention_mask": mask} for pad in (0, 200))
    ]
    assert found[0] == found[1]


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        torch.manual_seed(0)
        self.c, self.b, self.a = (nn.Linear(64, 64) for _ in range(3))
        self.act, self.wiring = nn.ReLU(), wiring

    def forward(self, x):
        return self.c(self.wiring(self, x))


def calibrated_bytes(wiring):
    batches = [correlated(512, 64, seed=1)]
    return packed_bytes(quantize_module(Wired(wiring), "q4_0", calibration=batches))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda m, x: x + m.b(m.act(m.a(m.act(x)))), lambda m, x: x + m.b(m.a(x.relu()).relu())),
        (lambda m, x: m.b(x.mul_(m.a(x))), lambda m, x: m.b(x * m.a(x))),
    ],
    ids=["one activation twice", "in place"],
)
def test_how_a_forward_is_spelled_has_no_effect(one, other):
    assert calibrated_bytes(one) == calibrated_bytes(other)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.b(m.a(x) + torch.randn_like(x)),
        lambda m, x: m.a(x) + m.b(0 * x) + m.b(x),
        lambda m, x: m.a(x) + m.b(x.flip(1)) + m.b(x),
    ],
    ids=["noise", "a first call with zeros", "two towers"],
)
def test_random_numbers_and_repeated_layers(wiring):
    def run(model):
        torch.manual_seed(1)
        return model(correlated(256, 64, seed=3))

    assert gain(Wired(wiring), [correlated(512, 64, seed=1)], run) < 0.6


def test_the_caller_s_random_state_and_autocast_are_kept():
    model, seen = perceptron(), set()
    model[1].register_forward_hook(lambda *call: seen.add(torch.is_autocast_enabled("cpu")))
    state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert (
            gain(model, [correlated(256, 64, seed=1)], lambda m: m(correlated(64, 64, seed=3)).float()) < 0.3
        )
    assert seen == {True} and torch.equal(state, torch.get_rng_state())


def test_training_mode_is_kept_and_has_no_effect():
    batches = [correlated(256, 64, seed=1)]
    one, other = (
        quantize_module(m, "q4_0", calibration=batches) for m in (perceptron(), perceptron().train())
    )
    assert packed_bytes(one) == packed_bytes(other) and other.training and other[2].training


def test_a_layer_that_never_runs_and_too_few_inputs_are_reported():
    model = perceptron()
    model[1].spare = nn.Linear(64, 32)
    plain = packed_bytes(quantize_module(copy.deepcopy(model), "q4_0"))
    with pytest.warns(
        UserWarning, match=r"(?s)far too few different inputs: 0, 3.*no token reached it: 1.spare"
    ):
        quantize_module(model, "q4_0", calibration=[correlated(2, 64, seed=1)])
    assert packed_bytes(model) == plain


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "from 1 to 128 batches"),
        (iter(lambda: torch.ones(1, 64), None), ValueError, "from 1 to 128 batches"),
        (torch.ones(4, 64), TypeError, "iterable of batches"),
        (["text"], TypeError, "not str"),
        ([(torch.ones(4, 64), torch.ones(4))], TypeError, "no labels"),
        ([torch.full((4, 64), torch.nan)], ValueError, "cannot quantize 0: its inputs are not finite"),
        ([torch.ones(4, 64), torch.ones(4, 63)], (RuntimeError, ValueError), "63"),
    ],
)
def test_after_a_bad_calibration_the_model_is_as_it_was(batches, error, message):
    model, threads = perceptron(), threading.active_count()
    with pytest.raises(error, match=message):
        quantize_module(model, "q4_0", calibration=batches)
    assert type(model[0]) is nn.Linear and "forward" not in vars(model[0])
    assert not model[0]._forward_pre_hooks and threading.active_count() <= threads
