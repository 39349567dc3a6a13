import copy
import csv
import io
import json
import re
import shutil
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny_models import float_model, rewritten, write

import qbench
from qbench._calibration.chunks import chunks_of
from qbench._evaluate import comparison, scoring
from qbench._evaluate.models import open_model
from qbench._terminal import without_controls
from qbench.cli import main
from qbench.nn import load_tokenizer

TEXT = "a quick brown fox\njumps über lazy dogs\n"  # no merges: its tokens are its bytes


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model, base = tmp_path_factory.mktemp("models"), float_model("llama"), float_model("llama")
    write(folder / "q4.gguf", model)
    write(folder / "f16.gguf", base, "F16")
    base.save_pretrained(folder / "base")
    load_tokenizer(folder / "f16.gguf").save_pretrained(folder / "base")
    (folder / "text").write_bytes(TEXT.encode())
    (folder / "windows").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "latin").write_bytes(TEXT.encode("latin-1"))
    (folder / "short").write_text("a")
    return folder, model, base


@pytest.fixture
def run(files, capsys, monkeypatch):
    monkeypatch.chdir(files[0])

    def run(command, *more):
        with pytest.raises(SystemExit) as ended:
            main([*command.split(), *more])
        return ended.value.code or 0, *capsys.readouterr()

    return run


def test_a_draft_changes_no_text_and_needs_the_engine(run):
    texts = {
        run(f"generate q4.gguf --prompt hi --seed 1 --temperature 1 --draft {name}")[:2]
        for name in ("none", "f16.gguf")
    }
    assert len(texts) == 1 and texts.pop()[0] == 0
    for options, cause in (
        ("base --draft q4.gguf", "needs a GGUF file"),
        ("q4.gguf --adapter absent", "absent"),
    ):
        status, _, error = run(f"generate {options} --prompt hi")
        assert status == 2 and cause in error


@pytest.mark.parametrize(("option", "ids"), [("", [104, 105]), ("--chat", [259, 104, 105, 261, 259])])
def test_generate_streams_what_the_float_model_says(run, files, option, ids):
    status, text, report = run(f"generate q4.gguf --prompt hi --max-tokens 5 --precision float {option}")
    tokens = files[1].generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :]
    wanted = load_tokenizer("q4.gguf").decode(tokens, skip_special_tokens=True)
    assert (status, text) == (0, wanted.replace("\b", "\\x08") + "\n")
    assert re.search(rf"prompt: {len(ids)} tokens, [\d.]+ tokens/s\ngenerated: 5 tokens, [\d.]+ tok", report)


def test_sampling_follows_the_seed_and_stops_at_the_context(run):
    runs = [run(f"generate f16.gguf --prompt {'a' * 58} --temperature 2 --seed {seed}") for seed in (1, 1, 2)]
    assert runs[0][1] == runs[1][1] != runs[2][1] and "generated: 6 tokens" in runs[0][2]


@pytest.mark.parametrize("model", ["f16.gguf", "base"])
def test_a_conversation_remembers_its_turns(run, files, monkeypatch, model):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffhi\r\n\nso\n"))
    status, text, report = run(f"generate {model} --max-tokens 4 --precision float")
    tokenizer, turns, wanted = load_tokenizer("f16.gguf"), [], ""
    for words in ("hi", "so"):
        turns.append({"role": "user", "content": words})
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").input_ids
        answer = files[2].generate(ids, max_new_tokens=4)[0, ids.shape[1] :]
        turns.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
        wanted += without_controls(turns[-1]["content"]) + "\n"
    assert (status, text) == (0, wanted) and ("cached" in report) == (model != "base")


def test_in_a_terminal_a_turn_that_is_too_long_does_not_end_the_conversation(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", typed := io.StringIO(f"{'a' * 99}\nhi\n"))
    typed.isatty = lambda: True
    status, _, report = run("generate f16.gguf --max-tokens 4")
    assert not status and re.search(r"Error: .*102 tokens .* context of 64\n> prompt: 5 tokens", report)


@pytest.mark.parametrize(("text", "base"), [("text", "f16.gguf"), ("windows", "base")])
def test_perplexity_and_divergence_match_their_definitions(run, files, text, base):
    status, report, _ = run(f"perplexity q4.gguf --text {text} --base {base} --context 9 --precision float")
    chunks = torch.tensor(list(TEXT.encode())[:36]).view(4, 9)
    ours, theirs = (each(chunks).logits[:, 4:8].flatten(0, 1).log_softmax(1) for each in files[1:])
    expected = {
        "perplexity": F.nll_loss(ours, chunks[:, 5:].flatten()).exp(),
        "base perplexity": F.nll_loss(theirs, chunks[:, 5:].flatten()).exp(),
        "KL divergence": F.kl_div(ours, theirs, reduction="batchmean", log_target=True),
        "same top token": 100 * (ours.argmax(1) == theirs.argmax(1)).float().mean(),
    }
    assert status == 0 and "16 tokens scored, in 4 x 9" in report
    for label, value in expected.items():
        assert float(re.search(rf"(?m)^{label} +([\d.]+)", report)[1]) == pytest.approx(
            float(value), rel=1e-3
        )


SEVERAL = "perplexity q4.gguf f16.gguf q4.gguf --text text --base base --context 9 --precision float"


def table_of(run, tmp_path, command):
    status, report, error = run(command, "--csv", str(tmp_path / "a.csv"))
    assert status == 0, error
    return report, {row["name"]: row for row in csv.DictReader((tmp_path / "a.csv").read_text().splitlines())}


def test_several_files_share_one_table(run, files, tmp_path):
    report, rows = table_of(run, tmp_path, SEVERAL)
    chunks = torch.tensor(list(TEXT.encode())[:36]).view(4, 9)
    ours, theirs = (each(chunks).logits[:, 4:8].flatten(0, 1).log_softmax(1) for each in files[1:])
    divergences = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
    expected = {
        "file_bytes": (files[0] / "q4.gguf").stat().st_size,
        "perplexity": F.nll_loss(ours, chunks[:, 5:].flatten()).exp(),
        "kl": divergences.mean(),
        "kl_error": divergences.std() / 4,
        "kl_p99": divergences.quantile(0.99),
        "same_top_token": (ours.argmax(1) == theirs.argmax(1)).float().mean(),
    }
    assert list(rows) == ["q4.gguf", "f16.gguf", "base (base)"]
    for name, value in expected.items():
        assert float(rows["q4.gguf"][name]) == pytest.approx(float(value), rel=1e-3), name
    assert float(rows["f16.gguf"]["kl"]) < 1e-8 and rows["base (base)"]["kl"] == ""
    assert re.search(rf"(?m)^q4.gguf +\d+ kB .* {float(rows['q4.gguf']['kl']):.6f} ", report)
    assert report.endswith(run("show latest")[1])


@pytest.mark.parametrize(("free", "most_loaded", "loads"), [(1 << 40, 3, 3), (40_000, 1, 9)])
def test_the_base_runs_once_whether_or_not_all_fit(run, tmp_path, monkeypatch, free, most_loaded, loads):
    """40 kB leave room for the logits of two of the four chunks."""
    expected = table_of(run, tmp_path, SEVERAL)[0]
    predict, alive, counts, passes = scoring.predict, weakref.WeakSet(), [], []

    def opened(*arguments):
        model, tokenizer = open_model(*arguments)
        alive.add(model)
        counts.append(len(alive))
        return model, tokenizer

    monkeypatch.setattr(comparison, "available_memory", lambda: free)
    monkeypatch.setattr(comparison, "open_model", opened)
    monkeypatch.setattr(scoring, "predict", lambda *given: passes.append(1) or predict(*given))
    assert table_of(run, tmp_path, SEVERAL)[0] == expected
    assert (max(counts), len(counts), len(passes)) == (most_loaded, loads, 3 * 4)


def test_the_error_of_a_percentile_is_its_spread_over_samples():
    samples = torch.from_numpy(np.random.default_rng(0).exponential(size=(200, 4000)))
    values, errors = np.transpose([scoring._quantile(sample, 0.99) for sample in samples])
    assert errors.mean() == pytest.approx(values.std(), rel=0.15)


def test_a_tokenizer_in_python_cuts_the_text_too():
    tokenizer = pytest.importorskip("transformers").ByT5Tokenizer(extra_ids=0)
    assert chunks_of(tokenizer, TEXT, 8, 2).flatten().tolist() == tokenizer.encode(TEXT)[:16]


def test_a_base_may_have_a_padded_vocabulary(run, files, tmp_path):
    model, tokenizer = copy.deepcopy(files[2]), load_tokenizer("f16.gguf")
    tokenizer.add_tokens([f"[PAD{index}]" for index in range(58)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    command = "perplexity q4.gguf --text text --base"
    assert run(command, str(tmp_path))[:2] == (0, run(command, "base")[1])


@pytest.mark.parametrize("role", ["", "--base"])
def test_an_export_never_replaces_a_model(run, files, tmp_path, role):
    blob = str(shutil.copy("q4.gguf", tmp_path / "sha256-0"))
    status, _, error = run(f"perplexity f16.gguf --text text {role}", blob, "--csv", blob)
    assert status == 2 and "cannot write" in error
    assert (tmp_path / "sha256-0").read_bytes() == (files[0] / "q4.gguf").read_bytes()


def test_a_ruined_model_leaves_a_stored_run_its_table(run, tmp_path):
    changes = {"output_norm.weight": np.full(128, 1e5, np.float32)}
    ruined = rewritten("q4.gguf", tmp_path / "ruined.gguf", changes)
    assert " inf " in run("perplexity q4.gguf --text text --base f16.gguf", str(ruined))[1]
    assert re.match(r"model +size +perplexity .* mean KL", run("show latest")[1])


@pytest.mark.parametrize("swapped", [slice(97, 99), slice(200, 240)], ids=["in the text", "many"])
def test_another_vocabulary_is_refused(run, tmp_path, swapped):
    tokens = list(qbench.open_gguf("q4.gguf").metadata["tokenizer.ggml.tokens"])
    tokens[swapped] = tokens[swapped][::-1]
    other = rewritten("q4.gguf", tmp_path / "other.gguf", {"tokenizer.ggml.tokens": tokens})
    status, text, error = run("perplexity q4.gguf --text text", str(other))
    assert (status, text) == (2, "") and "other.gguf has another vocabulary than q4.gguf" in error


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate absent.gguf --prompt a", "no file absent.gguf"),
        ("generate text --prompt a", "GGUF"),
        ("generate . --prompt a", "no Hugging Face model"),
        ("generate q4.gguf --prompt=", "empty"),
        (f"generate q4.gguf --prompt {'a' * 64}", "fill the context of 64"),
        ("generate q4.gguf --prompt a --temperature nan", "--temperature"),
        ("generate q4.gguf --prompt a --top-p 0", "--top-p"),
        ("generate q4.gguf --prompt a --device abacus", "abacus"),
        ("perplexity q4.gguf --text absent", "cannot read absent"),
        ("perplexity q4.gguf absent.gguf --text text", "no file absent.gguf"),
        ("perplexity q4.gguf --text text --csv text", "cannot write"),
        ("perplexity q4.gguf --text latin", "not UTF-8"),
        ("perplexity q4.gguf --text short", "has 1 tokens"),
        ("perplexity q4.gguf --text text --context 65", "longer than"),
    ],
)
def test_mistakes_are_named(run, command, message):
    status, text, error = run(command)
    assert (status, text) == (2, "") and message in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks the tensors 'model.layers.2."),
        ({"intermediate_size": 64}, "no Hugging Face model that loads"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_folder_whose_weights_do_not_fit_is_refused(run, tmp_path, changes, message):
    config = shutil.copytree("base", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    status, text, error = run("perplexity q4.gguf --text text --base", str(config.parent))
    assert (status, text) == (2, "") and message in error


def test_a_full_gpu_is_reported(run, monkeypatch):
    def load(*_, **__):
        raise torch.OutOfMemoryError("cuda:0 has no room")

    monkeypatch.setattr("qbench._evaluate.models.load_gguf", load)
    assert run("perplexity q4.gguf --text text")[::2] == (1, "Error: cuda:0 has no room\n")


def test_a_tilde_that_names_no_user_is_part_of_a_name(run, files):
    assert run("quantize f16.gguf ~draft.gguf --format q8_0")[0] == 0
    assert (files[0] / "~draft.gguf").is_file()
    assert "no file or folder ~absent" in run("quantize ~absent out.gguf")[2]


NAN = qbench.QTensor.from_bytes(b"\xff" * (128 * 4 * 18), "q4_0", (128, 128))
SIZES = (
    "block_count embedding_length feed_forward_length attention.head_count attention.key_length expert_count"
)


@pytest.mark.parametrize(
    "command", ["generate --prompt a", "generate --prompt a --temperature 1", "perplexity --text text"]
)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blk.0.attn_output.weight": NAN}, "logits are NaN or infinite"),
        ({"output_norm.weight": np.full(128, 3e38, np.float32)}, "logits are NaN or infinite"),
        ({"llama.rope.scaling.attn_factor": 1e300}, "attn_factor"),
        ({"llama.context_length": 1}, "fill the context of 1|too short to score"),
        (
            {f"llama.{key}": 1 << 24 for key in SIZES.split()[1:]} | {"llama.expert_used_count": 1},
            "cannot load",
        ),
        *(({f"llama.{key}": size}, "cannot load") for key in SIZES.split() for size in (1 << 24, 1 << 62)),
    ],
)
def test_a_damaged_model_is_named(run, tmp_path, command, changes, message):
    status, _, error = run(command, str(rewritten("q4.gguf", tmp_path / "bad.gguf", changes)))
    assert status == 2 and re.search(message, error)


def test_a_files_escape_codes_reach_the_terminal_as_text(run, tmp_path):
    changes = {"tokenizer.chat_template": "{{ raise_exception('\x1b[2J\x9b') }}"}
    assert (
        "\\x1b[2J\\x9b"
        in run("generate --prompt a --chat", str(rewritten("q4.gguf", tmp_path / "m.gguf", changes)))[2]
    )
    head = np.zeros((262, 128), np.float32)
    head[27, 0], head[13, 0] = 1, -1  # one of these two is always the likeliest
    text = run(
        "generate --prompt a --max-tokens 3",
        str(rewritten("q4.gguf", tmp_path / "m.gguf", {"output.weight": head})),
    )[1]
    assert re.fullmatch(r"(\\x1b|\\r){3}\n", text)


@pytest.mark.parametrize(
    "text", ["the 12 thé€ there\n" * 200, "th" * 999 + "e " * 300, " " * 700 + "the" * 500]
)
@pytest.mark.parametrize("adds", [False, True])
def test_a_text_is_tokenized_in_windows_and_only_as_far_as_needed(files, monkeypatch, text, adds):
    tokenizer, lengths = load_tokenizer(files[0] / "q4.gguf"), []
    tokenizer.add_bos_token = tokenizer.add_eos_token = adds
    ids, call = tokenizer.encode(text), type(tokenizer).__call__
    monkeypatch.setattr("qbench._calibration.chunks._WINDOW", 250)
    monkeypatch.setattr(
        type(tokenizer),
        "__call__",
        lambda self, part, **o: lengths.append(len(part)) or call(self, part, **o),
    )
    assert chunks_of(tokenizer, text, 10**6, None).tolist() == [ids]
    lengths.clear()
    assert chunks_of(tokenizer, text * 100, 8, 1).tolist() == [ids[:8]]
    assert sum(lengths) < 3 * len(text)
