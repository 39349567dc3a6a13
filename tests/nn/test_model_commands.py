import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from tiny_models import float_model, write

from qbench.cli import main
from qbench.nn import _text, load_tokenizer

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


@pytest.mark.parametrize(("option", "ids"), [("", [104, 105]), ("--chat", [259, 104, 105, 261, 259])])
def test_generate_streams_what_the_float_model_says(run, files, option, ids):
    status, text, report = run(f"generate q4.gguf --prompt hi --max-tokens 5 --precision float {option}")
    tokens = files[1].generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :]
    assert (status, text) == (0, load_tokenizer("q4.gguf").decode(tokens, skip_special_tokens=True) + "\n")
    assert re.search(rf"prompt: {len(ids)} tokens, [\d.]+ tokens/s\ngenerated: 5 tokens, [\d.]+ tok", report)


def test_sampling_follows_the_seed_and_stops_at_the_context(run):
    runs = [run(f"generate f16.gguf --prompt {'a' * 58} --temperature 2 --seed {seed}") for seed in (1, 1, 2)]
    assert runs[0][1] == runs[1][1] != runs[2][1] and "generated: 6 tokens" in runs[0][2]


def test_a_stream_holds_back_half_a_character(files):
    pieces = []
    stream = _text.Stream(load_tokenizer(files[0] / "q4.gguf"), pieces.append)
    for ids in [[97, 98], *([byte] for byte in "c€".encode()), [261], [100]]:
        stream.put(torch.tensor(ids))
    stream.end()
    assert pieces == ["c", "€", "d", ""]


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

    monkeypatch.setattr(_text, "load_gguf", load)
    assert run("generate q4.gguf --prompt a") == (1, "", "Error: cuda:0 has no room\n")


def test_a_tilde_that_names_no_user_is_part_of_a_name(run, files):
    assert run("quantize f16.gguf ~draft.gguf --format q8_0")[0] == 0
    assert (files[0] / "~draft.gguf").is_file()
    assert "no file or folder ~absent" in run("quantize ~absent out.gguf")[2]
