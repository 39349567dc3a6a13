"""`qbench quantize --calibrate` and `--size`, by the float model's outputs on another text."""

import numpy as np
import pytest
import torch
from family_models import ONE_OF_EACH, as_llama_cpp_writes
from gguf_samples import run
from oracle import nmse

import qbench
from qbench._quantizer import calibrated, measured, resuming
from qbench._quantizer.source import from_gguf
from qbench.nn import load_tokenizer
from qbench.nn._gguf.streamed import StoredMatrix, streamed_model


def letters(count, seed):
    return "".join(np.random.default_rng(seed).choice(list("cdefghij"), count))


@pytest.fixture
def quantize(tmp_path):
    (text := tmp_path / "text.txt").write_text(letters(768, 0))

    def made(source, *options, name="out.gguf"):
        options = [text if each == "TEXT" else each for each in options]
        status, out, error = run("quantize", source, tmp_path / name, *options)
        if status:
            raise ValueError(error)
        made.printed = out
        return tmp_path / name

    return made


CALIBRATE = ("--calibrate", "--text", "TEXT")


@torch.no_grad()
def error(path, family_file):
    ids = torch.tensor(load_tokenizer(family_file).encode(letters(384, 1))[:384]).view(-1, 128)
    found, exact = (streamed_model(from_gguf(each))(ids, use_cache=False)[0] for each in (path, family_file))
    return nmse(found.numpy(), exact.double().numpy())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_every_family_gains(family, quantize, name):
    source = family(name)[1]
    plain = error(quantize(source, "--format=q4_0", "--pure", name="plain.gguf"), source)
    assert error(quantize(source, "--format=q4_0", "--pure", *CALIBRATE), source) < 0.85 * plain
    assert "does not run" not in quantize.printed


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_a_fused_tensor_has_the_rows_that_its_parts_get(family, quantize, name, tmp_path):
    source = family(name)[1]
    fused = as_llama_cpp_writes(name, source, tmp_path / "fused.gguf")
    with qbench.open_gguf(fused) as file, qbench.open_gguf(source) as ours:
        qbench.save_gguf(tmp_path / "both.gguf", file.tensors, ours.metadata | file.metadata)
    paths = (
        quantize(each, "--format=q4_0", "--pure", *CALIBRATE, name=f"{n}.gguf")
        for n, each in enumerate((source, tmp_path / "both.gguf"))
    )
    apart, together = (error(path, source) for path in paths)
    assert together == pytest.approx(apart, rel=1e-3)


def test_an_expert_without_tokens_is_rounded_plainly(family, quantize, tmp_path):
    source = family("mixtral")[1]
    (tmp_path / "short.txt").write_text("cccc")
    found = qbench.open_gguf(
        quantize(source, "--format=q4_0", "--calibrate", "--text", tmp_path / "short.txt")
    )
    assert "no token reached it: blk.0.ffn_gate_exps.weight[" in quantize.printed
    assert "far too few different inputs: blk.0.attn_q.weight" in quantize.printed
    name = "blk.0.ffn_gate_exps.weight"
    assert (
        found.tensors[name].to_bytes()
        == qbench.quantize(qbench.open_gguf(source).tensors[name], "q4_0").to_bytes()
    )


@pytest.fixture
def fits(monkeypatch):
    """The names of the matrices that are fitted. `fits.most` interrupts a run."""

    class Fits(list):
        most = None

    seen, fit = Fits(), calibrated.Calibration._fit

    def counted(self, matrix, pairs):
        if len(seen) == seen.most:
            raise KeyboardInterrupt
        seen.append(matrix.name)
        return fit(self, matrix, pairs)

    monkeypatch.setattr(calibrated.Calibration, "_fit", counted)
    return seen


def interrupt(quantize, fits, *arguments):
    fits[:], fits.most = [], 9
    with pytest.raises(ValueError, match="same command goes on"):
        quantize(*arguments)
    fits[:], fits.most = [], None


def test_an_interrupted_run_goes_on_to_the_same_file(family, quantize, fits, tmp_path, monkeypatch):
    arguments = family("mixtral")[1], "--size=150k", "--calibrate", "--tokens=512", "--seed=3"
    whole, names = quantize(*arguments, name="whole.gguf").read_bytes(), list(fits)
    interrupt(quantize, fits, *arguments)
    assert not (tmp_path / "out.gguf").exists()
    for done in ("calibration_windows", "measure_costs"):
        monkeypatch.setattr(measured, done, lambda *_, **__: pytest.fail("it is done again"))
    assert quantize(*arguments).read_bytes() == whole and fits == names[9:]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.gguf", "text.txt", "whole.gguf"]


def test_nothing_is_taken_from_other_inputs_or_from_a_damaged_file(family, quantize, fits, tmp_path):
    arguments = family("llama")[1], "--format=q4_0", *CALIBRATE
    whole, names = quantize(*arguments, name="whole.gguf").read_bytes(), list(fits)
    interrupt(quantize, fits, *arguments, "--tokens=256")
    assert quantize(*arguments).read_bytes() == whole and fits == names

    interrupt(quantize, fits, *arguments)
    cut, flipped, *_ = (tmp_path / "out.gguf.qbench-resume").glob("*.npz")
    cut.write_bytes(cut.read_bytes()[:100])
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    assert quantize(*arguments).read_bytes() == whole and len(fits) == len(names) - 7


def test_fits_that_follow_a_damaged_one_are_redone_if_it_comes_out_differently(
    family, quantize, fits, tmp_path, monkeypatch
):
    arguments = family("llama")[1], "--format=q4_0", *CALIBRATE
    interrupt(quantize, fits, *arguments)
    min(
        (tmp_path / "out.gguf.qbench-resume").glob("*.npz"), key=lambda path: path.stat().st_mtime_ns
    ).unlink()
    read = StoredMatrix.weights  # as if another CPU had summed in another order
    monkeypatch.setattr(StoredMatrix, "weights", lambda *given: read(*given) * 1.001)
    assert quantize(*arguments).read_bytes() == quantize(*arguments, name="whole.gguf").read_bytes()


def test_a_piece_with_any_damaged_byte_is_whole_or_missing(tmp_path):
    cache, arrays = resuming.ResumeCache(tmp_path), {"a": np.arange(1500, dtype=np.int32), "b": np.ones(2)}
    cache.save("piece", arrays)
    data = (path := next(tmp_path.iterdir())).read_bytes()
    for at in (*range(0, 900, 3), *range(len(data) - 500, len(data))):
        path.write_bytes(data[:at] + bytes([data[at] ^ (1 if at % 2 else 64)]) + data[at + 1 :])
        if (found := cache.load("piece")) is not None:
            np.testing.assert_equal(found, arrays)
    cache._path("other").write_bytes(data)
    assert cache.load("other") is None


def test_two_runs_do_not_share_a_folder(family, quantize, tmp_path):
    with (
        resuming.folder_beside(tmp_path / "out.gguf", resumes=True),
        pytest.raises(ValueError, match="another run"),
    ):
        quantize(family("llama")[1], *CALIBRATE)


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3_moe", "bert"])
def test_a_size_beats_the_mix_of_that_size(family, quantize, name):
    source = family(name)[1]
    mix = quantize(source, "--format=q5_0", name="mix.gguf")
    sized = quantize(source, "--size", size := mix.stat().st_size, "--text", "TEXT")
    assert 0.99 * size < sized.stat().st_size <= size and error(sized, source) < 0.8 * error(mix, source)


def test_the_least_size_is_named_and_a_dry_run_is_exact(family, quantize, tmp_path):
    source, pin = family("llama")[1], "--tensor-type=attn_v=q8_0"
    with pytest.raises(ValueError, match=r"the least that it fits in is --size \d+") as refusal:
        quantize(source, "--size=1k", pin)
    least = int(str(refusal.value).split("--size ")[1].split()[0])
    quantize(source, f"--size={least}", pin, *CALIBRATE, "--dry-run")
    assert f"({least:,} bytes)" in quantize.printed and [p.name for p in tmp_path.iterdir()] == ["text.txt"]
    path = quantize(source, f"--size={least}", pin, *CALIBRATE)
    assert (
        path.stat().st_size == least
        and qbench.open_gguf(path).tensors["blk.0.attn_v.weight"].format == "q8_0"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size=1GB", "--format=q4_0"], "takes no --format"),
        (["--calibrate", "--imatrix=x"], "takes no --imatrix"),
        (["--text", "TEXT"], "are for --calibrate and --size"),
        (["--calibrate", "--text=missing.txt", "--dry-run"], "missing.txt"),
    ],
)
def test_mistakes_leave_nothing_behind(family, quantize, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        quantize(family("llama")[1], *options)
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]
