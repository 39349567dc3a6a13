import copy
import gc
import io
import pickle
import weakref

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qbench
from qbench._torch import operators
from qbench.nn import QEmbedding, QLinear

ROWS, COLS = 20, 64


def packed(seed=0, format="q4_0", rows=ROWS):
    return qbench.quantize(np.random.default_rng(seed).standard_normal((rows, COLS)), format)


def dense(w):
    raw = np.frombuffer(w.to_bytes(), np.uint8).reshape(len(w), -1)
    return torch.from_numpy(gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[w.format.upper()]))


def tied(seed=0, format="q4_0"):
    w = packed(seed, format)
    bias = torch.randn(ROWS, generator=torch.Generator().manual_seed(seed))
    return nn.Sequential(QEmbedding(w), QLinear(w, bias, precision="float"))


def expected(model, ids):
    return F.linear(dense(model[0].weight)[ids], dense(model[1].weight), model[1].bias.float())


def through_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


IDS = torch.tensor([[3, 19, 0], [7, 7, 8]])


@pytest.fixture(params=["fresh", "called"])
def model(request):
    torch.manual_seed(0)
    model = tied()
    if request.param == "called":
        model(IDS)
    return model


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_layers_match_float_ones(model, mode):
    with mode():
        torch.testing.assert_close(model(IDS), expected(model, IDS))
        assert model(IDS[:0]).shape == (0, 3, ROWS)
        assert torch.equal(model[0](torch.tensor(5, dtype=torch.int32)), dense(model[0].weight)[5])


def test_int8_is_the_default_and_equals_qmatmul():
    w, x = packed(), torch.randn(3, 2 * COLS)[:, ::2]
    with torch.no_grad():
        assert torch.equal(QLinear(w)(x), qbench.qmatmul(x, w))


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: through_file(model, weights_only=False),
    ],
)
def test_copies_compute_the_same_and_stay_tied(model, duplicate):
    other = duplicate(model)
    assert other[0].weight is other[1].weight
    assert other[1].bias is not model[1].bias
    assert torch.equal(other(IDS), model(IDS))
    assert torch.equal(torch.fx.symbolic_trace(other)(IDS), model(IDS))


def test_a_pickled_layer_loads_as_weights_only(model):
    x = torch.randn(COLS)
    assert torch.equal(through_file(model[1], weights_only=True)(x), model[1](x))


def test_a_state_dict_holds_gguf_bytes_once_and_loads_into_any_format(model):
    state = through_file(model.state_dict(), weights_only=True)
    assert state["0.weight"].numpy().tobytes() == model[0].weight.to_bytes()
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert state["1.weight_format"].tolist() == [1, gguf.GGMLQuantizationType.Q4_0]
    other = tied(1, "q8_0")
    other.load_state_dict(state)
    state["0.weight"].zero_()
    assert other[0].weight is other[1].weight
    assert torch.equal(other(IDS), model(IDS))


def test_a_state_dict_is_a_copy_and_may_untie(model):
    before = model[0].weight.to_bytes()
    kept = model.state_dict()
    kept["0.weight"].zero_()
    state = model.state_dict()
    assert state["1.weight"].numpy().tobytes() == before
    model.load_state_dict({**state, "0.weight": kept["0.weight"]})
    assert model[1].weight.to_bytes() == before and not any(model[0].weight.to_bytes())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(ROWS, COLS)}, "not packed"),
        ({"weight": torch.zeros(ROWS, 18, dtype=torch.uint8)}, "not weights of shape"),
        ({"weight_format": torch.tensor([2, 2, 0])}, "newer qbench"),
        ({"weight_format": torch.tensor([1, 999])}, "type 999"),
        ({"weight_format": None}, "missing or damaged"),
        ({"extra": torch.zeros(1)}, "Unexpected.*extra"),
    ],
)
def test_a_wrong_state_dict_is_refused(change, message):
    layer = QLinear(w := packed())
    with pytest.raises(RuntimeError, match=message):
        QLinear.empty(COLS, ROWS, "q4_0", bias=False).load_state_dict({**layer.state_dict(), **change})
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({**layer.state_dict(), **change})
    assert layer.weight.to_bytes() == w.to_bytes()
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight", "weight_format"]


@pytest.mark.parametrize("way", ["plain", "assign", "to_empty"])
def test_an_empty_layer_is_filled_by_loading(way):
    source, x = tied()[1], torch.randn(2, COLS)
    layer = QLinear.empty(COLS, ROWS, "q4_0", precision="float")
    assert layer(x.to("meta")).shape == (2, ROWS)
    with pytest.raises(ValueError, match="no weights yet"):
        layer(x)
    if way == "to_empty":
        layer.to_empty(device="cpu")
    layer.load_state_dict(source.state_dict(), assign=way == "assign")
    assert torch.equal(layer(x), source(x))
    assert layer.bias.requires_grad and layer.bias.data_ptr() != source.bias.data_ptr()


def test_moving_to_meta_and_loading_keeps_the_tie(model):
    state, y = model.state_dict(), model(IDS)
    model.to("meta")
    assert model(IDS.to("meta")).shape == y.shape
    model.load_state_dict(model.state_dict())
    model.load_state_dict(state)
    assert model[0].weight is model[1].weight
    assert torch.equal(model(IDS), y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casts_change_the_output_and_never_the_weights(model, dtype):
    w, exact = model[0].weight, expected(model, IDS)
    y = model.to("cpu", dtype)(IDS)
    assert y.dtype is dtype and model[1].bias.dtype is dtype and model[1].weight is w
    torch.testing.assert_close(y.float(), exact, rtol=0.02, atol=0.2)
    assert model.float()(IDS).dtype is torch.float32


def test_autocast_gives_the_dtype_that_linear_gives(model):
    x = torch.randn(4, COLS, requires_grad=True)
    with torch.autocast("cpu"):
        y, exact = model[1](x), F.linear(x, dense(model[1].weight), model[1].bias)
        assert model[1](x.double()).dtype is torch.float64
    torch.testing.assert_close(y, exact, rtol=0.02, atol=0.2)
    y.sum().backward()
    assert x.grad.dtype is model[1].bias.grad.dtype is torch.float32


TRACERS = {
    "eager": lambda module, x: module,
    "compile": lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "fx": lambda module, x: torch.fx.symbolic_trace(module),
    "jit": lambda module, x: torch.jit.trace(module, x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_layers_give_values_and_gradients(model, tracer):
    torch.testing.assert_close(TRACERS[tracer](model, IDS)(IDS.flip(0)), expected(model, IDS.flip(0)))
    layer, x, grad = model[1], torch.randn(2, 3, COLS, requires_grad=True), torch.randn(2, 3, ROWS)
    traced = TRACERS[tracer](layer, x)
    for_x, for_bias = torch.autograd.grad(traced(x), (x, *traced.parameters()), grad)
    torch.testing.assert_close(for_x, grad @ dense(layer.weight))
    torch.testing.assert_close(for_bias, grad.sum((0, 1)))


def test_a_compiled_layer_follows_new_weights_and_autocast_without_a_bias():
    layer, x = QLinear(packed()), torch.randn(2, COLS, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(x).sum().backward()
    layer.load_state_dict(QLinear(other := packed(1)).state_dict())
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert torch.equal(compiled(x), qbench.qmatmul(x, other))
    with torch.autocast("cpu"):
        assert torch.equal(compiled(x), layer(x)) and compiled(x).dtype is torch.bfloat16


def test_the_operators_pass_torchs_own_checks():
    handle, x = operators.handle_for(packed()), torch.randn(3, COLS, requires_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for op, arguments in {
        operators.linear: (x, handle, torch.randn(ROWS), ROWS, "int8"),
        operators.linear_transposed: (torch.randn(3, ROWS, requires_grad=True), handle, COLS),
        operators.embedding: (IDS, handle, COLS, torch.float16),
    }.items():
        assert set(torch.library.opcheck(op, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_a_handle_keeps_its_weights_alive_and_no_longer():
    layer = QLinear(packed())
    weight, alias, stranger = weakref.ref(layer.weight), layer._handle.detach(), layer._handle.clone()
    del layer
    gc.collect()
    assert operators.weight_of(alias) is weight()
    del alias
    assert weight() is None
    with pytest.raises(ValueError, match="not in this process"):
        operators.weight_of(stranger)


def test_an_adapter_trains_over_packed_weights():
    torch.manual_seed(0)
    base = nn.Sequential(QLinear(packed(rows=COLS)), QLinear(packed(1)))
    down, up = nn.Linear(COLS, 2, bias=False), nn.Linear(2, COLS, bias=False)
    x = torch.randn(32, COLS)
    target = base[1](base[0](x) + x[:, :1] @ torch.randn(1, COLS) * 4)
    optimizer, losses = torch.optim.Adam([down.weight, up.weight], 0.05), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(F.mse_loss(base[1](base[0](x) + up(down(x))), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: QLinear(torch.zeros(4, 32)), TypeError, "QTensor"),
        (lambda: QLinear(packed()[None]), ValueError, "matrix"),
        (lambda: QLinear(packed(), torch.zeros(3)), ValueError, "bias"),
        (lambda: QLinear(packed(), True), TypeError, "bias"),
        (lambda: QLinear(packed(), precision="fp8"), ValueError, "precision"),
        (lambda: QLinear(packed())(torch.zeros(3, 32)), ValueError, "shape"),
        (lambda: QLinear(packed())(torch.zeros(())), ValueError, "shape"),
        (lambda: QLinear(packed())(torch.zeros(COLS, dtype=torch.int64)), TypeError, "int64"),
        (lambda: QLinear(packed())(np.zeros(COLS)), TypeError, "torch tensor"),
        (lambda: QLinear(packed())(torch.zeros(COLS, device="meta")), ValueError, "meta"),
        (lambda: QLinear.empty(48, 4, "q4_0"), ValueError, "multiple"),
        (lambda: QLinear.empty(64, -4, "q4_0"), ValueError, "negative"),
        (lambda: QEmbedding(packed(), dtype=torch.int8), TypeError, "dtype"),
        (lambda: QEmbedding(packed())(torch.tensor([ROWS])), IndexError, "index 20"),
        (lambda: QEmbedding(packed())(torch.tensor([-1])), ValueError, "index -1"),
        (lambda: QEmbedding(packed())(torch.tensor([1.0])), TypeError, "int64"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with torch.no_grad(), pytest.raises(error, match=message):
        mistake()
