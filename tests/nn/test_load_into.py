"""load_into, on files that the gguf package wrote as ComfyUI's converter does."""

import copy

import diffusers
import gguf
import pytest
import torch
import transformers
from tiny_models import IDS, float_model, nmse
from torch import nn

from qbench.nn import QEmbedding, QLinear, load_into

Type = gguf.GGMLQuantizationType


def write(path, model, *, prefix="", reshapes=False, without=(), extra=None):
    """Save `model`, and leave it with the values that the file holds."""
    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor in (model.state_dict() | (extra or {})).items():
        values, kind = tensor.numpy(), Type.BF16 if "bias" in name else Type.F16
        if name in without:
            continue
        if not tensor.is_floating_point():
            writer.add_tensor(prefix + name, values.reshape(values.shape or 1))
            continue
        if reshapes and values.ndim > 1 and values.size % 256 == 0:
            writer.add_array(f"comfy.gguf.orig_shape.{prefix}{name}", list(values.shape))
            values = values.reshape(-1, 256)
        kind = Type.Q8_0 if values.ndim > 1 and values.shape[-1] % 32 == 0 else kind
        raw = gguf.quantize(values, kind)
        tensor.copy_(torch.from_numpy(gguf.dequantize(raw, kind)).view_as(tensor))
        writer.add_tensor(prefix + name, raw, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(8, 64), nn.Linear(64, 8)
        self.head.weight = self.table.weight
        self.conv, self.norm = nn.Conv3d(4, 8, 2), nn.BatchNorm3d(8)
        self.odd, self.token = nn.Linear(8, 64), nn.Parameter(torch.randn(1, 4, 64))

    def forward(self, ids):
        x = self.norm(self.conv(self.table(ids).view(1, 4, 4, 4, 4)))
        return self.head(self.odd(x.mean((2, 3, 4))) + self.token)


@pytest.fixture
def exact():
    torch.manual_seed(0)
    return Mixed().eval()


@pytest.mark.parametrize(("device", "prefix"), [("meta", ""), ("cpu", "model.diffusion_model.")])
def test_every_kind_of_tensor(exact, device, prefix, tmp_path):
    path = write(tmp_path / "a.gguf", exact, prefix=prefix, reshapes=True, without=["head.weight"])
    with torch.device(device):
        model = Mixed().eval()
    for _ in range(2):  # the second time, into packed layers
        assert load_into(model, path, precision="float") is model
        assert nmse(model(torch.arange(4)), exact(torch.arange(4)).detach()) < 1e-10
    assert isinstance(model.table, QEmbedding) and model.head.weight is model.table.weight
    assert type(model.odd) is nn.Linear and model.token.requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_diffusers_transformer_on_the_meta_device(dtype, tmp_path):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1, "sample_size": 8}
    exact = diffusers.DiTTransformer2DModel(**sizes).eval()
    path = write(tmp_path / "a.gguf", exact)
    with torch.device("meta"):  # its table of positions is in no file
        model = nn.Module.to(diffusers.DiTTransformer2DModel(**sizes), dtype).eval()
    load_into(model, path, precision="float")
    x, given = torch.randn(1, 4, 8, 8), (torch.tensor([3]), torch.tensor([5]))
    assert isinstance(model.transformer_blocks[0].attn1.to_q, QLinear) and model.dtype is dtype
    assert model.num_parameters() == exact.num_parameters()
    bound = 1e-10 if dtype is torch.float32 else 1e-3
    assert nmse(model(x.to(dtype), *given).sample, exact(x, *given).sample.detach()) < bound


def test_a_transformers_model_on_the_meta_device(tmp_path):
    path = write(tmp_path / "a.gguf", exact := float_model("llama"))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(exact.config)
    assert nmse(load_into(model, path, precision="float")(IDS).logits, exact(IDS).logits) < 1e-10
    assert model.num_parameters() == exact.num_parameters()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"without": ["odd.bias"]}, "lacks the tensor 'odd.bias'"),
        ({"extra": {"more": torch.ones(2)}}, "no place for the tensor 'more'"),
        (
            {"extra": {"odd.weight": torch.ones(8, 64)}},
            r"'odd.weight' has the shape \(8, 64\), but .* \(64, 8\)",
        ),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(exact, options, message, tmp_path):
    path, model = write(tmp_path / "a.gguf", exact, reshapes=True, **options), Mixed()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_into(model, path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_buffer_that_nothing_can_fill_is_named(tmp_path):
    path, layer = write(tmp_path / "a.gguf", nn.Linear(32, 4)), nn.Linear(32, 4, device="meta")
    assert isinstance(load_into(copy.deepcopy(layer), path), QLinear)
    layer.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match=r"'table'.*init_empty_weights"):
        load_into(layer, path)
