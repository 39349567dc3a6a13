import numpy as np
import pytest
import torch
from family_models import family_model, save_checkpoint
from tiny_models import float_model, rewritten, write

from qbench._quantizer import sampling
from qbench._quantizer.pipeline import open_source
from qbench._quantizer.text import calibration_windows, consecutive_chunks

BOS, END, ANSWER = 259, 261, [261, 259]
TEXT = "".join(f"{n:04}\n" for n in range(3000, 3400)).replace("12", "ab")  # no merges: tokens are bytes


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    model = float_model("llama")
    model.lm_head.weight *= 2
    return write(tmp_path_factory.mktemp("text") / "chat.gguf", model, "F16"), model


@pytest.fixture
def windows(tiny, tmp_path):
    def made(text=None, changes=None, **options):
        path = rewritten(tiny[0], tmp_path / "m.gguf", {"tokenizer.chat_template": None} | (changes or {}))
        (folder := tmp_path / "work").mkdir(exist_ok=True)
        if text is not None:
            (tmp_path / "text").write_bytes(text)
        options = {"tokens": 256, "context": 32, "seed": 0, "folder": folder, "progress": len} | options
        found = calibration_windows(open_source(str(path)), text and tmp_path / "text", **options)
        assert not list(folder.iterdir())
        return found

    return made


def test_windows_are_spread_over_a_long_text(windows):
    found = windows(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), tokens=110, context=25)
    starts = [TEXT.encode().index(bytes(row)) for row in found.tolist()]
    assert found.shape == (4, 25) and starts == [250, 750, 1250, 1750]


@pytest.mark.parametrize(
    ("size", "context", "shape"), [(70, 32, (2, 32)), (9, 32, (1, 9)), (2000, 512, (4, 64))]
)
def test_the_text_and_the_model_bound_the_windows(windows, size, context, shape):
    assert windows(TEXT[:size].encode(), context=context).shape == shape


def test_consecutive_chunks_each_open_with_the_bos(tiny, tmp_path):
    path = rewritten(tiny[0], tmp_path / "m.gguf", {"tokenizer.ggml.add_bos_token": True})
    (tmp_path / "text").write_text("abcdefghijklm")
    chunks = consecutive_chunks(open_source(str(path)), tmp_path / "text", context=4)
    assert chunks.tolist() == [[BOS, *b"abc"], [BOS, *b"efg"], [BOS, *b"ijk"]]


def test_sampling_follows_its_own_seed(windows):
    state = torch.get_rng_state()
    first, again, other = (windows(seed=seed) for seed in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    assert first.shape == (8, 32) and torch.equal(first, again) and (first != other).float().mean() > 0.5


def test_samples_are_as_surprising_as_the_float_model_expects(windows, tiny, monkeypatch):
    """Only at temperature 1 is the mean loss the entropy."""
    monkeypatch.setattr(sampling, "_CACHE_BYTES", 16 * 64 * 512)  # two batches
    found = windows(tokens=2048, context=64)
    predicted = tiny[1](found).logits[:, 1:-1].log_softmax(-1)
    excess = predicted.gather(2, found[:, 2:, None])[..., 0] - (predicted.exp() * predicted).sum(-1)
    excess = excess[~np.isin(found[:, 1:-1], [260, END])]
    assert len(found.unique(dim=0)) == 32
    assert abs(excess.mean()) < 4 * excess.std() / len(excess) ** 0.5 < 0.2


def test_an_end_token_opens_a_document_or_a_turn(windows, tiny):
    template = {"tokenizer.chat_template": open_source(str(tiny[0])).metadata["tokenizer.chat_template"]}
    embedding, head = np.ones((2, 262, 128), np.float32) * [[[100]], [[0]]]
    head[ord("x")], head[END] = 0.5, 1  # it would stop at once, and otherwise writes x
    weights = {"token_embd.weight": np.float32(embedding), "output.weight": np.float32(head)}
    document, conversation = windows(changes=template | weights, tokens=128, context=64).tolist()
    written = [ord("x")] * 16
    assert chr(document[0]).isupper() and document[1:18] == [*written, END] and document[18] != END
    at = conversation.index(END)
    assert conversation[0] == BOS and conversation[at - 16 : at + 20] == [
        *written,
        *ANSWER,
        *written,
        END,
        BOS,
    ]


def test_an_embedder_needs_a_text(tmp_path):
    source = open_source(str(save_checkpoint(family_model("bert"), tmp_path)))
    with pytest.raises(ValueError, match=r"embedding model .* --text"):
        calibration_windows(source, None, tokens=64, context=16, seed=0, folder=tmp_path, progress=len)
