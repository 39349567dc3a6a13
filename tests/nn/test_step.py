"""The native step against transformers' own forward."""

import copy
import functools
import gc
import logging
import pickle
import warnings
import weakref

import pytest
import torch
import transformers
from tiny_models import IDS, VOCABULARY, float_model, nmse, write
from torch import nn

import qbench
from qbench._decoding import runner
from qbench._graph import program
from qbench.nn import QbenchConfig, QLinear, load_gguf
from qbench_kernels.codegen.tables import Header


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    exact = float_model("qwen3", attention_bias=True)
    return write(tmp_path_factory.mktemp("qwen3") / "m.gguf", exact), exact


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


TEXT = torch.randint(VOCABULARY, (2, 50), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(50) >= torch.tensor([[3], [0]])).long()


def in_turns(model, lengths, mask=MASK):
    """The logits of the tokens that are no padding."""
    cache, positions, found, start = transformers.DynamicCache(), (mask.cumsum(1) - 1).clamp(0), [], 0
    for length in lengths:
        new, start = slice(start, start + length), start + length
        given = {"attention_mask": mask[:, :start], "position_ids": positions[:, new], "cache": cache}
        found.append(model(TEXT[:, new], **given).logits)
    return torch.cat(found, 1)[mask[:, :start].bool()]


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [(name, "Q4_0") for name in ("llama", "qwen2", "qwen3", "mixtral", "qwen3_moe")]
    + [("llama", "F16"), ("llama", "BF16"), ("mixtral", "F16")],
)
def test_padded_batches_match_across_turns(tmp_path, steps, model_type, kind):
    path = write(tmp_path / "m.gguf", exact := float_model(model_type), kind)
    model, plain = (load_gguf(path, precision="float", fuse=fuse) for fuse in (True, False))
    lengths = (30, 1, 1, 4, 14)
    found = in_turns(model, lengths)
    assert nmse(found, in_turns(plain, lengths)) < 1e-10
    assert nmse(found, in_turns(exact, [50])) < 1e-10
    assert steps == [(27, 30), (1, 1), (1, 1), (4, 4), (14, 14)]


def test_int8_keeps_its_cache_in_float16(file, steps):
    output = load_gguf(file[0])(TEXT)
    assert {layer.keys.dtype for layer in output.cache.layers} == {torch.float16}
    assert 1e-8 < nmse(output.logits, file[1](TEXT).logits) < 2e-3
    assert steps == [(50, 50)]


def test_a_sliding_window(tmp_path, steps):
    model = load_gguf(write(tmp_path / "m.gguf", exact := float_model("mixtral")), precision="float")
    whole = in_turns(model, [50])
    model.config.sliding_window = exact.config.sliding_window = 7
    found = in_turns(model, [40, 1, 9])
    assert nmse(found, in_turns(exact, [50])) < 1e-10 < nmse(found, whole)
    assert len(steps) == 4


@pytest.mark.parametrize("kept", [0, 1, 13])
def test_a_long_prompt_goes_in_chunks_and_short_tables(file, steps, monkeypatch, kept):
    monkeypatch.setattr(runner, "MOST_TOKENS", 20)
    monkeypatch.setattr(program, "_TABLE_WORK", 1 << 16)
    model = load_gguf(file[0], precision="float")
    assert nmse(model(TEXT, logits_to_keep=kept).logits, file[1](TEXT, logits_to_keep=kept).logits) < 1e-10
    assert steps == [(20,), (20,), (10, 10), (20,), (20,)]
    assert len(model.forward.captured[1].program.bind(20, 1, 1, 1).segments) > 2


def test_a_throttled_step_gives_the_same_bits(file, monkeypatch):
    monkeypatch.setattr(program, "_PARALLEL_WORK", 0)
    monkeypatch.setattr("qbench_kernels.codegen.threads._count", 3)
    model, used = load_gguf(file[0]), []
    wanted, binding = in_turns(model, [20, 1]), model.forward.captured[1].program.bind(2, 2, 2, 1)
    monkeypatch.setattr(binding.throttle, "record", lambda *_: used.append(binding.throttle.threads))
    for count in (2, 1):
        monkeypatch.setattr(binding.throttle, "threads", count)
        assert torch.equal(in_turns(model, [20, 1]), wanted)
    table = binding.segments[0][0]
    assert used == [2, 2, 1, 1] and [Header.from_address(table.address_for(n)).threads for n in (2, 9)] == [
        2,
        3,
    ]


def test_labels_and_tuples(file, steps):
    found, wanted = (
        m(TEXT, labels=TEXT, use_cache=False, return_dict=False)
        for m in (load_gguf(file[0], precision="float"), file[1])
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert steps


def test_a_cache_is_copied_only_when_somebody_looks_into_it(file, copies):
    model, exact = load_gguf(file[0], precision="float"), file[1]
    cache = model(TEXT[:, :5]).cache
    model(TEXT[:, 5:9], cache=cache)
    cache.crop(-2)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([0, 3]))
    cache.reorder_cache(torch.tensor([1, 0]))
    found = model(TEXT.flip(0)[:, 7:12], cache=cache).logits
    assert cache.get_seq_length() == 12 and nmse(found, exact(TEXT.flip(0)).logits[:, 7:12]) < 1e-10
    assert type(cache) is transformers.DynamicCache and cache.is_initialized and not copies
    assert nmse(cache.layers[1].keys, exact(TEXT.flip(0)[:, :12]).cache.layers[1].keys) < 1e-10
    assert type(cache.layers[1]) is transformers.DynamicLayer and copies == ["out"]


def test_a_cache_outlives_its_model_and_loads_without_code(file, tmp_path):
    cache = (model := load_gguf(file[0]))(IDS).cache
    step = weakref.ref(model.forward.captured[1])
    del model
    gc.collect()
    assert step() is None
    torch.save(cache, tmp_path / "cache.pt")
    with torch.serialization.safe_globals([transformers.DynamicCache, transformers.DynamicLayer]):
        assert torch.equal(torch.load(tmp_path / "cache.pt").layers[1].keys, cache.layers[1].keys)


def test_padding_between_tokens_and_after_them(file, steps):
    mask = MASK.clone()
    mask[0, 47:] = mask[1, [12, 30, 33, 34]] = 0
    found, wanted = (
        in_turns(m, (30, 1, 1, 18), mask) for m in (load_gguf(file[0], precision="float"), file[1])
    )
    assert nmse(found, wanted) < 1e-10 and steps == [(27, 29), (1,), (1, 1), (15, 16)]


def test_keys_that_a_mask_hides_for_a_while_are_not_lost(file, steps):
    def logits(model):
        cache, mask = model(TEXT[:, :9]).cache, torch.ones(2, 12)
        mask[0, 2:5] = 0
        first = model(TEXT[:, 9:12], attention_mask=mask, cache=cache).logits
        cache.reorder_cache(torch.tensor([1, 0]))
        return torch.cat([first, model(TEXT[:, 12:15], cache=cache).logits])

    assert nmse(logits(load_gguf(file[0], precision="float")), logits(file[1])) < 1e-10 and len(steps) == 3


def test_a_row_has_the_bits_that_it_has_alone(file):
    model = load_gguf(file[0])
    assert torch.equal(in_turns(model, (30, 1, 19))[:47], model(TEXT[:1, 3:]).logits[0])


def test_a_loss_on_what_follows_padding_is_transformers(file, steps):
    model, scored = load_gguf(file[0], precision="float"), TEXT.where(MASK.roll(1, 1) * MASK != 0, -100)
    for labels in (scored, TEXT):
        with warnings.catch_warnings(action="ignore"):
            found, wanted = (m(TEXT, attention_mask=MASK, labels=labels).loss for m in (model, file[1]))
        torch.testing.assert_close(found, wanted)
        assert len(steps) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("skip", [(), ("lm_head", "model.embed_tokens")], ids=["packed", "float ends"])
def test_a_16_bit_checkpoint_runs_natively(file, tmp_path, steps, dtype, skip):
    copy.deepcopy(file[1]).to(dtype).save_pretrained(tmp_path)
    config = QbenchConfig("q8_0", skip=skip)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    first = model(TEXT[:, :30])
    assert first.logits.dtype is first.cache.layers[0].keys.dtype is dtype
    with pytest.warns(UserWarning, match="output_hidden_states"):
        second = model(TEXT[:, 30:40], cache=first.cache, output_hidden_states=True)
    logits = [first.logits, second.logits, model(TEXT[:, 40:], cache=first.cache).logits]
    assert nmse(torch.cat(logits, 1), file[1](TEXT).logits) < 3e-3 and steps == [(30, 30), (10, 10)]


def test_an_overflow_of_the_cache_is_an_error_on_every_path(file):
    model, exact = load_gguf(file[0]), copy.deepcopy(file[1])
    cache = model(IDS).cache
    for each in (model, exact):
        each.model.layers[1].self_attn.v_proj.bias.data[0] = 1e5
    calls = [lambda: model(IDS, cache=cache), lambda: load_gguf(file[0])(IDS, cache=exact(IDS).cache)]
    for call in (*calls, lambda: model.generate(IDS), lambda: model.generate(IDS, num_beams=2)):
        with pytest.raises(ValueError, match="too large for the float16 cache"):
            call()
    assert cache.get_seq_length() == IDS.shape[1]


@pytest.mark.parametrize("later", [0, 2])
def test_a_cropped_cache_leaves_the_tensors_that_someone_holds(file, later):
    model = load_gguf(file[0], precision="float")
    cache = model(TEXT[:, :9]).cache
    held, before = cache.layers[0].keys, cache.layers[0].keys.clone()
    for token in range(later):
        model(TEXT[:, token, None], cache=cache)
    cache.crop(-4)
    model(TEXT[:, 20:24], cache=cache)
    assert torch.equal(held, before)


def test_a_model_exports(file):
    model = load_gguf(file[0], precision="float")
    graph = torch.export.export(model, (IDS,), {"use_cache": False}, strict=False).module()
    assert nmse(graph(IDS, use_cache=False).logits, file[1](IDS).logits) < 1e-10


EDITS = {
    "crop": lambda cache: cache.crop(-4),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
    "write": lambda cache: cache.layers[0].values.mul_(2),
    "replace": lambda cache: setattr(cache.layers[1], "keys", -cache.layers[1].keys),
    "copy": lambda cache: vars(cache).update(vars(copy.deepcopy(cache))),
    "pickle": lambda cache: vars(cache).update(vars(pickle.loads(pickle.dumps(cache)))),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_the_cache_takes_effect(file, steps, edit):
    def logits(model):
        cache = model(TEXT[:, :9]).cache
        EDITS[edit](cache)
        return model(TEXT[:, 9:12], cache=cache).logits

    assert nmse(logits(load_gguf(file[0], precision="float")), logits(file[1])) < 1e-10
    assert len(steps) == 2


def test_a_cache_passes_between_the_two_paths(file, steps):
    model, exact = load_gguf(file[0]), file[1]
    cache = exact(TEXT[:, :9]).cache
    model(TEXT[:, 9:20], cache=cache)
    found = model(TEXT[:, 20:], cache=cache, output_hidden_states=True).logits
    assert nmse(found, exact(TEXT).logits[:, 20:]) < 2e-3
    assert steps == [(11, 11)]


def test_mistakes_are_named(file, monkeypatch):
    model = load_gguf(file[0])
    with pytest.raises(ValueError, match="100 tokens are past the model's context length of 64"):
        model(TEXT.view(1, -1))
    with pytest.raises(IndexError, match="index 262 is out of range"):
        model(IDS + 1)
    with pytest.raises(ValueError, match="the cache does not fit this model and batch"):
        model(IDS, cache=model(TEXT).cache)
    monkeypatch.setattr("qbench._decoding.cache.available_memory", lambda: 10**8)
    with pytest.raises(
        MemoryError, match=r"the KV cache for 9000 x 8 tokens takes 0.3 GB, and 0.1 GB are free"
    ):
        model(IDS.expand(9000, -1))


def test_the_log_says_which_path_ran_and_each_cause_gives_one_warning(file, caplog):
    model = load_gguf(file[0])
    with (
        caplog.at_level(logging.INFO, "qbench.nn"),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        model(IDS)
        model(IDS)
        with torch.enable_grad():
            model(IDS)
        model(IDS, output_hidden_states=True)
        with model.model.norm.register_forward_hook(lambda *_: None):
            model.generate(IDS, max_new_tokens=3)
            model(IDS)
        model.train()(IDS)
        model.eval()(IDS)
    causes = ["gradients are on", "the call has output_hidden_states", "model.norm has a hook"]
    assert [message.removeprefix("Qwen3ForCausalLM runs ") for message in caplog.messages] == [
        "natively",
        *(f"in transformers, since {cause}" for cause in (*causes, "it is in training mode")),
        "natively",
    ]
    for warning, cause in zip(caught, causes, strict=True):
        assert cause in str(warning.message) and "as slowly" in str(warning.message)
        assert warning.filename == __file__


OTHER = qbench.QTensor.from_bytes(bytes([1, 40] * 9 * 4 * 96), "q4_0", (96, 128))
CHANGES = {
    "data": lambda layer: layer.input_layernorm.weight.data.mul_(2),
    "new data": lambda layer: setattr(layer.self_attn.o_proj.bias, "data", torch.ones(128)),
    "parameter": lambda layer: setattr(layer.self_attn.q_norm, "weight", nn.Parameter(torch.zeros(32))),
    "weights": lambda layer: setattr(layer.mlp.up_proj, "weight", OTHER),
    "layer": lambda layer: setattr(layer.mlp, "gate_proj", QLinear(OTHER, precision="float")),
    "adapter": lambda layer: setattr(layer.mlp, "up_proj", nn.Sequential(layer.mlp.up_proj, nn.Tanh())),
    "block": lambda layer: setattr(layer, "mlp", nn.Identity()),
    "hook": lambda layer: layer.self_attn.register_forward_hook(lambda _, x, y: (-y[0], y[1])),
    "pre-hook": lambda layer: layer.mlp.down_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "patch": lambda layer: setattr(layer.self_attn, "forward", lambda hidden_states, **_: (hidden_states, 0)),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Softsign()),
    "strides": lambda layer: layer.input_layernorm.weight.as_strided_((128,), (0,)),
    "attribute": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_takes_effect(file, change):
    model, plain = (load_gguf(file[0], precision="float", fuse=fuse) for fuse in (True, False))
    before = model(IDS).logits
    for each in (model, plain):
        CHANGES[change](each.model.layers[1])
    assert nmse(model(IDS).logits, plain(IDS).logits) < 1e-10 < nmse(model(IDS).logits, before)


@pytest.mark.parametrize("name", ["", "self_attn", "mlp"])
def test_a_patch_to_a_class_takes_effect(file, name, monkeypatch):
    model, exact = load_gguf(file[0], precision="float"), file[1]
    before = model(IDS).logits
    kind = type(exact.model.layers[0].get_submodule(name))
    original = kind.forward

    @functools.wraps(original)
    def negated(*args, **kwargs):
        y = original(*args, **kwargs)
        return (-y[0], y[1]) if isinstance(y, tuple) else -y

    monkeypatch.setattr(kind, "forward", negated)
    assert nmse(model(IDS).logits, exact(IDS).logits) < 1e-10 < nmse(model(IDS).logits, before)


def test_a_used_model_is_copied_inspected_and_freed_like_any_other(file, steps):
    model, exact = load_gguf(file[0], precision="float"), copy.deepcopy(file[1])
    logits = model(IDS).logits
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, logits) and len(steps) == 2
    other = copy.deepcopy(model)
    found, wanted = (torch.stack(m(IDS, output_hidden_states=True).hidden_states) for m in (other, exact))
    assert nmse(found, wanted) < 1e-10
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model, other
    gc.collect()
    assert weight() is None
