"""`Engine.embed` against transformers and sentence-transformers, and an engine's pickle."""

import pickle
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from family_models import family_model, random_model, save_checkpoint
from manual import example
from tiny_models import float_model, write
from tqdm import tqdm

import qbench
from qbench._embedding import inputs
from qbench._embedding.encoding import Encoding
from qbench._embedding.reader import Reader, Text
from qbench.nn import load_gguf, load_tokenizer
from qbench.nn._native.step import capture

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RANDOM = np.random.RandomState(0)
IDS = [RANDOM.randint(3, 256, length).tolist() for length in (1, 2, 17, 70, 256, 5)]
MANY = [RANDOM.randint(3, 256, length).tolist() for length in RANDOM.randint(0, 200, 70)]
TEXTS = [
    "A cat sits on the mat.",
    "",
    "Кошка спит.",
    "猫が寝ている。",
    "  Tabs\tand\r\nlines ",
    "word " * 300,
]


def converted(model, folder, pooling):
    save_checkpoint(model, folder)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(f'{{"pooling_mode": "{pooling}"}}')
    (folder / "modules.json").write_text('[{"path": "1_Pooling", "type": "models.Pooling"}]')
    qbench.quantize_model(folder, folder / "m.gguf", format="q8_0", proof=False)
    return folder / "m.gguf"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return converted(family_model("bert"), tmp_path_factory.mktemp("bert"), "mean")


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    qbench.quantize_model(
        MINILM, path := tmp_path_factory.mktemp("minilm") / "minilm.gguf", format="q8_0", proof=False
    )
    return path


@pytest.fixture
def reads(monkeypatch):
    """For each step, its thread, the threads that it may use, and its tokens."""
    seen, read = [], Reader.read

    def noted(self, texts, pooling):
        seen.append((threading.get_ident(), qbench.get_num_threads(), sum(len(text.ids) for text in texts)))
        return read(self, texts, pooling)

    monkeypatch.setattr(Reader, "read", noted)
    return seen


@pytest.fixture
def set_threads():
    before = qbench.get_num_threads()
    yield qbench.set_num_threads
    qbench.set_num_threads(before)


@pytest.mark.parametrize(("name", "pooling"), [("bert", "mean"), ("bert", "cls"), ("qwen3", "lasttoken")])
@torch.no_grad()
def test_vectors_are_pooled_from_transformers_hidden_states(tmp_path, name, pooling):
    path = converted(random_model(name, head_dim=16), tmp_path, pooling)
    model, engine = load_gguf(path, precision="float", fuse=False), qbench.Engine(path, precision="float")
    states = [model.base_model(torch.tensor([ids])).last_hidden_state[0].numpy() for ids in IDS]
    wanted = np.array(
        [{"mean": each.mean(0), "cls": each[0], "lasttoken": each[-1]}[pooling] for each in states]
    )
    found = engine.embed([*IDS, []])
    assert found.dtype == np.float32 and np.abs(found[:-1] - wanted).max() < 1e-4 and not found[-1].any()
    unit = wanted / np.linalg.norm(wanted, axis=1, keepdims=True)
    assert np.abs(engine.embed(IDS, normalize=True) - unit).max() < 1e-5
    assert engine.embed([]).shape == (0, 64)


@pytest.mark.parametrize(
    ("model_type", "head", "settings"),
    [
        ("bert", "ForSequenceClassification", {"num_labels": 1}),
        ("xlm-roberta", "ForSequenceClassification", {"pad_token_id": 1, "type_vocab_size": 2}),
        ("gemma3_text", "", {"use_bidirectional_attention": True, "sliding_window": 9, "head_dim": 16}),
    ],
)
@torch.no_grad()
def test_the_step_takes_types_offset_positions_heads_and_windows(model_type, head, settings):
    config = random_model(model_type, **settings).config
    config.initializer_range = 0.15
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    reader = Reader(*capture(model, "float", {}, is_headless=not head)[:2])
    texts = [Text(0, [*ids[:3], 1, *ids[3:]], [at % 2 for at in range(len(ids) + 1)]) for ids in IDS[:4]]
    calls = [
        {"input_ids": [text.ids], **({"token_type_ids": [text.types]} if head else {})} for text in texts
    ]
    wanted = [model(**{key: torch.tensor(each) for key, each in given.items()})[0][0] for given in calls]
    found = reader.read(texts, "cls" if head else "none")
    assert np.abs(found - (torch.stack if head else torch.cat)(wanted).numpy()).max() < 1e-4


def test_a_vector_has_the_same_bits_beside_any_texts_on_any_threads(file, reads, set_threads):
    engine, tokens = qbench.Engine(file), sum(map(len, MANY))
    set_threads(3)
    together = engine.embed(MANY)
    assert {threads for _, threads, _ in reads} == {1} and sum(count for *_, count in reads) == tokens
    assert len(reads) < len(MANY) / 2 and qbench.get_num_threads() == 3
    assert np.array_equal(together[:9], np.concatenate([engine.embed([ids]) for ids in MANY[:9]]))
    assert reads[-1][:2] == (threading.get_ident(), 3)
    set_threads(1)
    assert np.array_equal(together, engine.embed(iter(MANY[::-1]))[::-1])


def test_an_error_on_one_thread_ends_the_job(file, reads, set_threads, monkeypatch):
    engine, before, encode = qbench.Engine(file), threading.active_count(), Encoding.encode
    monkeypatch.setattr(Encoding, "encode", lambda self, text: encode(self, text) if text else int(text))
    set_threads(2)
    with pytest.raises(ValueError, match=r"texts\[60\]: invalid literal"):
        engine.embed(["a" * 99] * 60 + [""] + ["a" * 99] * 900)
    assert len(reads) < 30 and threading.active_count() == before and qbench.get_num_threads() == 2


def test_a_long_job_takes_no_more_memory_than_its_vectors(file):
    engine, peaks = qbench.Engine(file), []
    for count in (600, 60, 600):  # the first binds the steps
        tracemalloc.start()
        engine.embed(["a" * 96] * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 540 * 64 * 4 + 400_000  # all tokens' ids alone would take 420 kB


def test_a_generator_is_read_a_portion_at_a_time(file, reads, monkeypatch):
    monkeypatch.setattr(inputs, "_MOST_CHARACTERS", 20)
    steps_before = []
    qbench.Engine(file).embed(steps_before.append(len(reads)) or "a" * 10 for _ in range(5))
    assert steps_before == [0, 0, 1, 1, 2]


def test_portions_change_neither_the_vectors_nor_the_numbers_in_messages(file, monkeypatch):
    import pandas as pd
    import pyarrow as pa

    engine, texts = qbench.Engine(file), [*"abcdef", "g" * 300, "h" * 300]
    with pytest.warns(UserWarning):
        whole = engine.embed(texts)
    monkeypatch.setattr(inputs, "_MOST_TEXTS", 3)
    columns = pd.Series(texts, index=range(8, 0, -1)), pa.chunked_array([texts]), np.array(texts)
    for given in (
        iter(texts),
        tqdm(iter(texts), total=8, disable=True),
        dict.fromkeys(texts).keys(),
        *columns,
    ):
        with pytest.warns(UserWarning, match=r"2 of the 8 texts .* texts\[6\]"):
            assert np.array_equal(engine.embed(given), whole)
    with pytest.raises(TypeError, match=r"texts\[7\]: it must be a text"):
        engine.embed(iter([*"abcdefg", b"h"]))


def test_a_list_is_checked_before_any_work(file, reads):
    for last, error in [("\ud800", "it is not valid UTF-8"), (np.nan, "it must be a text .* not nan")]:
        with pytest.raises((TypeError, ValueError), match=rf"texts\[9000\]: {error}"):
            qbench.Engine(file).embed(["a"] * 9000 + [last])
    assert not reads


def test_a_huge_text_of_few_tokens_is_cut_too(minilm):
    engine = qbench.Engine(minilm)
    with pytest.warns(UserWarning, match="2 of the 2 texts had to be cut"):
        found = engine.embed(["cat" + " " * 2_000_000 + "dog", "a" * 2_000_000])
    assert np.array_equal(found, engine.embed(["cat", "[UNK]"]))


def test_mistakes_are_named(file, tmp_path):
    engine, decoder = qbench.Engine(file), qbench.Engine(write(tmp_path / "m.gguf", float_model("llama")))
    for error, words, call in [
        (TypeError, r"call embed\(\[text\]\)", lambda: engine.embed("one text")),
        (TypeError, r"texts\[1\]: it must be a text", lambda: engine.embed(["a", None])),
        (TypeError, "normalize must be True or False", lambda: engine.embed(["a"], "no")),
        (ValueError, r"texts\[0\]: index 288 is out of range", lambda: engine.embed([[288]])),
        (ValueError, "257 tokens are past the context of 256", lambda: engine.embed([[5] * 257])),
        (ValueError, "is an embedder, which scores no pairs", lambda: engine.score("a", ["b"])),
        (ValueError, "cannot generate: it is an embedding model", lambda: engine.generate(["a"])),
        (ValueError, "cannot generate", lambda: engine.stream("a")),
        (ValueError, "takes no draft", lambda: qbench.Engine(file, draft=file)),
        (ValueError, "past the model's own, 256", lambda: qbench.Engine(file, context=257)),
        (ValueError, "embed needs an embedder", lambda: decoder.embed(["a"])),
        (ValueError, "score needs an embedder or a reranker", lambda: decoder.score("a", ["b"])),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_minilm_matches_sentence_transformers_and_warns_once(minilm):
    from sentence_transformers import SentenceTransformer

    with pytest.warns(UserWarning, match=r"2 of the 7 texts had to be cut to 256 .* texts\[5\]") as caught:
        found = qbench.Engine(minilm).embed(texts := [*TEXTS, "Long. " * 200_000])
    assert [each.filename for each in caught] == [__file__]
    cosines = (found * SentenceTransformer(MINILM, device="cpu").encode([each[:9000] for each in texts])).sum(
        1
    )
    assert cosines.min() > 0.999 and cosines.mean() > 0.9995


def test_texts_and_pairs_are_cut_as_transformers_cuts_them(minilm):
    tokenizer, encoding = load_tokenizer(minilm), Encoding(qbench.open_gguf(minilm).metadata, 512, 16)
    words = [" ".join(map(str, range(count))) for count in (1, 6, 7, 13, 14, 15, 40)] + [" " * 9000 + "end"]
    for texts in [*((each,) for each in words), *((a, b) for a in words for b in words)]:
        wanted, (ids, types, is_cut) = (
            tokenizer(*texts, truncation=True, max_length=16),
            encoding.encode(*texts),
        )
        assert (ids, types or [0] * len(ids)) == (wanted.input_ids, wanted.token_type_ids)
        assert is_cut == (len(tokenizer(*texts).input_ids) > 16)


def test_a_pickle_holds_the_file_and_the_options(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "m.gguf", float_model("llama"))
    decoder = qbench.Engine("m.gguf", context=40, precision="float", draft="m.gguf")
    data, whole = pickle.dumps(decoder), str(tmp_path / "m.gguf")
    monkeypatch.chdir(file.parent)
    options = {"model": whole, "context": 40, "precision": "float", "draft": whole, "adapter": None}
    assert (again := pickle.loads(data)).__getstate__() == {"version": 1, **options} and len(data) < 500
    assert again.generate([[5, 6]])[0].tokens == decoder.generate([[5, 6]])[0].tokens
    with pytest.raises(ValueError, match="version 2, which needs a newer qbench"):
        object.__new__(qbench.Engine).__setstate__({"version": 2, **options})


def test_another_process_embeds_from_a_pickle_without_torch(file):
    code = "import pickle, sys; found = pickle.load(sys.stdin.buffer).embed(['a cat'])\n"
    code += "assert not {'torch', 'transformers'} & set(sys.modules); sys.stdout.buffer.write(found)"
    engine = qbench.Engine(file)
    found = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(engine))
    assert found == engine.embed(["a cat"]).tobytes()


@pytest.mark.thorough
def test_the_example_embeds_a_table_with_dask(minilm, tmp_path, monkeypatch):
    import pandas as pd

    code = example("embeddings.md", "dask")
    monkeypatch.chdir(tmp_path)
    Path("minilm.gguf").symlink_to(minilm)
    Path("texts").mkdir()
    for number in range(3):
        pd.DataFrame({"text": TEXTS[number : number + 3]}).to_parquet(f"texts/{number}.parquet")
    exec(code, {"__name__": "__main__"})
    table = pd.read_parquet("vectors")
    assert len(code.splitlines()) <= 20 and len(table) == 9
    assert np.array_equal(np.stack(table.vector), qbench.Engine(minilm).embed(table.text))
