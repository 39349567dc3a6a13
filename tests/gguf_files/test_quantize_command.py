import os
import signal
import struct

import gguf
import numpy as np
import pytest
from gguf_samples import run, write_with_gguf_package
from oracle import gaussian, nmse

import qbench
from qbench._quantizer import pipeline
from qbench.gguf import _writer

UP, EXPERTS, NORM = "blk.0.ffn_up.weight", "blk.0.ffn_gate_exps.weight", "blk.0.attn_norm.weight"
TENSORS = {
    "token_embd.weight": gaussian(8, 256).astype(np.float16),
    UP: gaussian(12, 256, seed=2),
    EXPERTS: gaussian(3, 5, 256, seed=3),
    "blk.0.attn_q.weight": gaussian(4, 96),
    "blk.0.attn_k.weight": gaussian(4, 40),
    "blk.0.ffn_gate_inp.weight": gaussian(3, 256),
    "blk.0.table.weight": np.ones((2, 256), np.int32),
    NORM: gaussian(256),
}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "_CHUNK_ELEMENTS", 1024)
    return write_with_gguf_package(tmp_path / "source.gguf", TENSORS, lambda file: file.add_int16("kept", 7))


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / "model.gguf").write_bytes(b"old")
    return path


def is_untouched(out):
    return [file.read_bytes() for file in out.parent.iterdir()] == [b"old"]


def types_in(path):
    return {found.name: found.tensor_type.name.lower() for found in gguf.GGUFReader(path).tensors}


def test_the_file_and_the_printed_errors_are_right(source, out):
    status, printed, progress = run("quantize", source, out, "--format", "Q4_K")
    assert status == 0
    assert " ".join(types_in(out).values()) == "q6_k q4_k q4_k q5_0 f16 f32 i32 f32"
    errors = {line.split()[0]: line.split()[-1] for line in printed.splitlines() if line}
    for found in gguf.GGUFReader(out).tensors[:5]:
        error = nmse(gguf.dequantize(found.data, found.tensor_type), TENSORS[found.name].astype(float))
        assert error < 0.01
        assert float(errors[found.name]) == pytest.approx(error, rel=0.01)
    assert "q5_0 (for q4_k)" in printed
    assert "[8/8]" in progress
    written = qbench.open_gguf(out)
    np.testing.assert_array_equal(written.tensors[NORM], TENSORS[NORM])
    assert written.metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert type(written.metadata["kept"]) is np.int16


def test_the_function_writes_what_the_command_does(source, out, tmp_path, capsys):
    run("quantize", source, out, "--format=q5_0", "--tensor-type=ffn_up=q8_0")
    threads, lines = qbench.get_num_threads(), []
    options = {"format": "q5_0", "tensor_type": {"ffn_up": "q8_0"}, "threads": 3, "progress": lines.append}
    report = qbench.quantize_model(source, path := tmp_path / "own.gguf", **options)
    assert path.read_bytes() == out.read_bytes() and report.nbytes == path.stat().st_size
    assert {each.name: each.type for each in report.tensors} == types_in(path)
    assert qbench.get_num_threads() == threads and lines and capsys.readouterr() == ("", "")
    with pytest.raises(ValueError, match="seed"):
        qbench.quantize_model(source, path, seed=-1)


def test_overrides_pure_and_dry_run(source, out):
    options = [
        "--format=q5_0",
        "--pure",
        "--tensor-type",
        "ffn_up=BF16",
        "--tensor-type",
        r"blk\.0\.ffn=q8_0",
    ]
    assert "bf16" in run("quantize", source, out, *options, "--dry-run")[1]
    assert is_untouched(out)
    assert run("quantize", source, out, *options)[0] == 0
    assert " ".join(types_in(out).values()) == "q5_0 bf16 q8_0 q5_0 f16 f32 i32 f32"
    exact = gguf.quantize(TENSORS[EXPERTS], gguf.GGMLQuantizationType.Q8_0)
    assert qbench.open_gguf(out).tensors[EXPERTS].to_bytes() == exact.tobytes()


@pytest.mark.parametrize("alignment", [32, 4096])
def test_a_dry_run_gives_the_exact_size(tmp_path, out, alignment):
    qbench.save_gguf(source := tmp_path / "source.gguf", TENSORS, {"general.alignment": alignment})
    reports = [run("quantize", source, out, "--format=q8_0", *dry)[1] for dry in (["--dry-run"], [])]
    assert all(f"({out.stat().st_size:,} bytes)" in printed for printed in reports)


def test_a_quantized_source_needs_consent_unless_it_is_expanded(source, out, tmp_path):
    packed = tmp_path / "packed.gguf"
    run("quantize", source, packed, "--format=q8_0")
    assert "--allow-requantize" in run("quantize", packed, out, "--format=q5_0")[2]
    assert run("quantize", packed, out, "--format=q5_0", "--allow-requantize")[0] == 0
    assert types_in(out)[UP] == "q5_0"
    assert run("quantize", packed, out, "--format=f32")[0] == 0
    expanded = qbench.open_gguf(out).tensors[UP]
    np.testing.assert_array_equal(expanded, qbench.quantize(TENSORS[UP], "q8_0").dequantize())


def older_imatrix(path, entries):
    parts = [
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 10, values.size) + values.tobytes()
        for name, values in entries.items()
    ]
    path.write_bytes(struct.pack("<i", len(parts)) + b"".join(parts) + struct.pack("<ii4s", 10, 4, b"text"))
    return path


def gguf_imatrix(path, entries):
    tensors = {f"{name}.in_sum2": values for name, values in entries.items()}
    tensors |= {f"{name}.counts": np.float32(values[:, :1] != 0) for name, values in entries.items()}
    return write_with_gguf_package(path, tensors)


@pytest.mark.parametrize("save", [older_imatrix, gguf_imatrix])
def test_each_matrix_and_each_expert_gets_its_own_importance(source, out, tmp_path, save):
    importance = np.exp(2 * gaussian(3, 256, seed=5))
    importance[1] = 0
    imatrix = save(tmp_path / "imatrix", {UP: importance[2:], EXPERTS: importance})
    status, printed, _ = run("quantize", source, out, "--imatrix", imatrix)
    assert status == 0
    assert "covers 2 of the 4" in printed
    found = qbench.open_gguf(out).tensors
    assert found[UP].to_bytes() == qbench.quantize(TENSORS[UP], "q4_k", importance=importance[2]).to_bytes()
    assert found[UP].to_bytes() != qbench.quantize(TENSORS[UP], "q4_k").to_bytes()
    for expert, own in enumerate([importance[0], None, importance[2]]):
        wanted = qbench.quantize(TENSORS[EXPERTS][expert], "q4_k", importance=own)
        assert found[EXPERTS][expert].to_bytes() == wanted.to_bytes()


@pytest.mark.parametrize(("stem", "measured"), [("attn_v", "attn_qkv"), ("attn_qkv", "attn_q")])
def test_importance_is_shared_by_a_fused_tensor_and_its_parts(out, tmp_path, stem, measured):
    name, weights, importance = f"blk.3.{stem}.weight", gaussian(6, 64), np.exp(2 * gaussian(1, 64, seed=5))
    source = write_with_gguf_package(tmp_path / "source.gguf", {name: weights})
    imatrix = gguf_imatrix(tmp_path / "imatrix", {f"blk.3.{measured}.weight": importance})
    qbench.quantize_model(source, out, format="q4_0", imatrix=imatrix)
    wanted = qbench.quantize(weights, "q4_0", importance=importance[0])
    assert qbench.open_gguf(out).tensors[name].to_bytes() == wanted.to_bytes()


@pytest.mark.parametrize("save", [older_imatrix, gguf_imatrix])
def test_a_wrong_importance_matrix_is_named(source, out, tmp_path, save):
    ones, path = np.ones((1, 256), np.float32), tmp_path / "imatrix"
    wrong = {"names none": {"other": ones}, "128 values": {UP: ones[:, :128]}, "finite": {UP: ones * np.nan}}
    for message, entries in wrong.items():
        assert message in run("quantize", source, out, "--imatrix", save(path, entries))[2]
    os.truncate(path, 500)
    assert "truncated" in run("quantize", source, out, "--imatrix", path)[2]
    path.write_text("<html>Not found</html>")
    assert "HTML" in run("quantize", source, out, "--imatrix", path)[2]
    assert "no importance matrix" in run("quantize", source, out, "--imatrix", source)[2]
    assert is_untouched(out)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--format=q4", "unknown --format 'q4'; choose from"),
        ("--tensor-type=q8_0", "PATTERN=TYPE"),
        ("--tensor-type=ffn=i32", "cannot write 'i32'"),
        ("--tensor-type=(=q8_0", "no regular expression"),
        ("--tensor-type=v_proj=q8_0", "matches no tensor"),
        ("--imatrix=absent.dat", "there is no importance matrix"),
        ("--threads=0", "thread count"),
    ],
)
def test_a_mistake_is_named(source, out, option, message):
    status, printed, error = run("quantize", source, out, option)
    assert (status, printed) == (2, "")
    assert message in error
    assert is_untouched(out)


def test_wrong_paths_are_named(source, out):
    assert "one of the inputs" in run("quantize", source, source)[2]
    assert "a folder" in run("quantize", source, out.parent)[2]
    assert "No such folder" in run("quantize", source, out.parent / "absent" / "model.gguf")[2]
    assert "no file or folder" in run("quantize", "models/absent.gguf", out)[2]
    assert "no config.json" in run("quantize", out.parent, out)[2]


@pytest.mark.parametrize(
    ("value", "mix", "message"),
    [(np.nan, "q8_0", "NaN"), (np.inf, "f32", "inf"), (1e5, "f16", "100000"), (1e30, "q8_0", "too large")],
)
def test_a_weight_that_cannot_be_stored_fails_the_run(tmp_path, out, value, mix, message):
    weights = gaussian(4, 32)
    weights[3, 1] = value
    source = write_with_gguf_package(tmp_path / "bad.gguf", {"first.weight": gaussian(4, 32), UP: weights})
    status, _, error = run("quantize", source, out, "--format", mix)
    assert status == 2
    assert f"tensor '{UP}'" in error
    assert message in error
    assert is_untouched(out)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_the_old_file_and_no_other(source, out, monkeypatch, number):
    def interrupt(*_):
        assert len(list(out.parent.iterdir())) == 2
        assert callable(signal.getsignal(number))
        signal.raise_signal(number)

    monkeypatch.setattr(pipeline, "_convert", interrupt)
    # A background job starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run("quantize", source, out)[0] == 128 + number
    finally:
        signal.signal(signal.SIGINT, before)
    assert is_untouched(out)
