import json
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from gguf_samples import array, file_bytes, key, run, tensor, text, write_with_gguf_package
from oracle import assert_qmatmul, decode, gaussian, random_payload, random_tensor

import qbench
from qbench.cli import main
from qbench.gguf import _writer
from qbench_kernels.files import atomic_write

CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
EVERY_VALUE = [
    *(key(f"one.{code}", kind, struct.pack(f"<{code}", 1)) for kind, code in CODES.items()),
    *(key(f"two.{code}", 9, array(kind, 2, struct.pack(f"<2{code}", 0, 1))) for kind, code in CODES.items()),
    *(key(f"empty.{kind}", 9, array(kind, 0)) for kind in range(13)),
    key("text", 8, text("héllo\0\x1b[31m")),
    key("no.utf8", 9, array(8, 2, text(b"\xff\xfe") + text(""))),
    key("nested", 9, array(9, 3, array(2, 1, b"\7\0") + array(8, 1, text("a")) + array(9, 1, array(6, 0)))),
    key("nan", 6, struct.pack("<f", float("nan"))),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("version", [2, 3])
def test_opening_and_saving_keeps_every_value_and_its_type(path, version):
    path.write_bytes(file_bytes(EVERY_VALUE, version=version))
    with qbench.open_gguf(path) as file:
        metadata = file.metadata
        qbench.save_gguf(path, file.tensors, metadata)
    assert path.read_bytes() == file_bytes(EVERY_VALUE)
    assert type(metadata["one.H"]) is np.uint16
    assert metadata["two.q"].dtype == np.int64
    assert metadata["text"] == "héllo\0\x1b[31m"
    assert metadata["nested"][0].tolist() == [7]
    assert metadata["nested"][1] == ["a"]


def test_python_values_get_the_types_that_llama_cpp_asks_for(path):
    values = {"n": 3, "minus": -3, "huge": 1 << 40, "x": 0.5, "tiny": 1e-60, "yes": True, "ids": [1, 2]}
    qbench.save_gguf(path, {}, {**values, "scores": [1, 0.5], "words": ("a", "b")})
    fields = gguf.GGUFReader(path).fields
    types = [fields[name].types[-1].name for name in [*values, "scores", "words"]]
    assert " ".join(types) == "UINT32 INT32 UINT64 FLOAT32 FLOAT64 BOOL INT32 FLOAT32 STRING"
    assert {name: fields[name].contents() for name in values} == values


def test_every_format_is_read_from_and_written_for_the_gguf_package(path, tmp_path):
    names = [name for name in qbench.FORMATS if name.upper() in gguf.GGMLQuantizationType.__members__]
    payloads = {name: (random_payload(name, 3, 256), name) for name in names}
    file = qbench.open_gguf(write_with_gguf_package(path, payloads))
    assert list(file.tensors) == names
    for name, (raw, _) in payloads.items():
        assert (file.tensors[name].format, file.tensors[name].shape) == (name, (3, 256))
        np.testing.assert_array_equal(file.tensors[name].dequantize(), decode(raw, name))
    qbench.save_gguf(tmp_path / "again.gguf", file.tensors, file.metadata)
    assert (tmp_path / "again.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("alignment", [1, 8, 24, 4096])
def test_arrays_of_any_type_rank_layout_and_alignment(path, alignment, monkeypatch):
    monkeypatch.setattr(_writer, "_CHUNK_ELEMENTS", 8)
    values = np.arange(48).reshape(2, 1, 2, 4, 3)
    kinds = (np.int8, np.float64, np.float16, ml_dtypes.bfloat16, np.int16, np.int32, np.int64, np.float32)
    arrays = {"odd": np.ones(3, np.int8)} | {np.dtype(kind).name: values.astype(kind) for kind in kinds}
    arrays |= {"strided": gaussian(6, 5).T[::2], "scalar": np.array(2.5), "empty": gaussian(0, 4)}
    given = {"swapped": values.astype(">f4"), "torch": torch.tensor(values).bfloat16().requires_grad_()}
    qbench.save_gguf(path, arrays | given, {"general.alignment": alignment})
    found = qbench.open_gguf(path).tensors
    for name, wanted in (arrays | {"swapped": arrays["float32"], "torch": arrays["bfloat16"]}).items():
        np.testing.assert_array_equal(found[name], wanted, strict=True)
        assert found[name].flags.aligned
        assert not found[name].flags.writeable
    if alignment in (8, 4096):  # the gguf package takes only powers of two
        np.testing.assert_array_equal(gguf.GGUFReader(path).tensors[2].data, values)


def test_mapped_weights_outlive_the_file_and_can_replace_it(path):
    weights = qbench.QTensor.from_bytes(random_payload("q4_0", 32, 64), "q4_0", (2, 16, 64))
    qbench.save_gguf(path, {"w": weights})
    with qbench.open_gguf(path) as file:
        mapped = file.tensors["w"]
        assert file.tensors["w"] is mapped
    with pytest.raises(ValueError, match="closed"):
        file.tensors["w"]
    expert = mapped[1]
    assert_qmatmul(gaussian(1, 64), expert)
    qbench.save_gguf(path, {"repacked": expert})
    assert qbench.open_gguf(path).tensors["repacked"].to_bytes() == weights[1].to_bytes()
    assert pickle.loads(pickle.dumps(mapped)).to_bytes() == weights.to_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_leaves_no_pages_of_the_file_in_memory(path):
    def resident_kb():
        after_name = Path("/proc/self/smaps").read_text().partition(str(path))[2]
        return int(after_name.partition("Rss:")[2].split()[0])

    qbench.save_gguf(path, {"w": random_tensor("q4_0", 4096, 4096)})
    file = qbench.open_gguf(path)  # which keeps it mapped after the repacking
    weights = file.tensors["w"]
    assert resident_kb() < 100
    for read in (weights.dequantize, weights[::-1]._storage.panels, weights._storage.panels):
        read()
        assert resident_kb() < 100


@pytest.mark.parametrize("name", ["q5_0", "iq2_xxs"])
@pytest.mark.parametrize("order", [[20, 3, 3, 0, 11], []])
def test_rows_picked_from_a_file_are_those_rows(path, name, order):
    weights = random_tensor(name, 21, 256)
    qbench.save_gguf(path, {"w": weights})
    picked = qbench.open_gguf(path).tensors["w"][np.array(order, int)]
    wanted = np.frombuffer(weights.to_bytes(), np.uint8).reshape(21, -1)[order]
    for _ in range(2):  # from the file, and then from the panels
        assert picked.to_bytes() == wanted.tobytes() and picked[1:3].to_bytes() == wanted[1:3].tobytes()
        picked._storage.panels()


@pytest.fixture
def splits(path):
    tensors = {f"t{index}": gaussian(2, 4, seed=index) for index in range(5)}
    write_with_gguf_package(path, tensors, split_max_tensors=2)
    return tensors, sorted(path.parent.iterdir())


def test_any_split_opens_the_whole_model(splits):
    tensors, parts = splits
    assert len(parts) == 3
    for part in parts:
        file = qbench.open_gguf(part)
        np.testing.assert_equal(dict(file.tensors), tensors)
        assert file.metadata == {"general.architecture": "llama"}


def test_faults_in_splits_are_named(splits, path):
    _, (first, second, third) = splits
    with pytest.raises(ValueError, match="one of 3 splits"):
        qbench.open_gguf(third.replace(path))
    with pytest.raises(ValueError, match=f"split 3 of 3 is missing.*{third.name}"):
        qbench.open_gguf(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ValueError, match="says that it is split 2 of 3"):
        qbench.open_gguf(first)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"w": np.zeros(4, np.uint8)}, {}, "'w'.*uint8.*from_bytes"),
        ({"w": [1.0]}, {}, "'w'.*not list"),
        ({"w": np.zeros((1,) * 6)}, {}, "'w'.*6 dimensions"),
        ({"w": torch.zeros(2, device="meta")}, {}, "'w'.*meta"),
        ({1: np.zeros(1)}, {}, "must be a str"),
        ([np.zeros(1)], {}, "mapping"),
        ({}, {"k": None}, "'k'.*NoneType"),
        ({}, {"k": [1, "a"]}, "'k'.*int and str"),
        ({}, {"k": 1 << 64}, "'k'.*64 bits"),
        ({}, {"k": np.float16(1)}, "'k'.*float16"),
        ({}, {"general.alignment": 0}, "alignment"),
    ],
)
def test_a_failed_save_leaves_the_old_file(path, tensors, metadata, message):
    path.write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=message):
        qbench.save_gguf(path, tensors, metadata)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_saving_follows_links_and_keeps_permissions(path):
    path.touch(0o600)
    (link := path.with_name("link.gguf")).symlink_to(path)
    qbench.save_gguf(link, {}, {"k": "v"})
    assert qbench.open_gguf(path).metadata == {"k": "v"}
    assert path.stat().st_mode & 0o777 == 0o600


def test_inspect_lists_everything_and_keeps_text_harmless(path):
    tensors = [tensor("[bold]w\n", (2, 32), 8), tensor("future", (4,), 999, 96)]
    path.write_bytes(file_bytes([*EVERY_VALUE, key("long", 8, text("x" * 200))], tensors, bytes(128)))
    status, out, _ = run("inspect", path)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert {"two.h int16[2] [0, 1]", "[bold]w\\n q8_0 2x32 68 B", "future unknown (999) 4 ?"} <= set(lines)
    assert "q8_0 1 64 68 B 8.50" in lines
    assert "\x1b" not in out
    assert "x" * 200 not in out
    assert "x" * 200 in run("inspect", path, "--full")[1]
    document = json.loads(run("inspect", path, "--json")[1], parse_constant=pytest.fail)
    assert document["metadata"]["nested"] == {"type": "array[3]", "value": [[7], ["a"], [[]]]}
    assert document["tensors"]["[bold]w\n"] == {"type": "q8_0", "shape": [2, 32], "bytes": 68}


def test_the_next_write_removes_what_a_killed_one_left_but_not_a_live_ones_file(tmp_path):
    program = (
        "import os, pathlib, sys; from qbench_kernels.files import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])): os._exit(9)"
    )
    for name in ("a.gguf", "other.gguf"):
        subprocess.run([sys.executable, "-c", program, tmp_path / name], check=False)
    assert len(list(tmp_path.glob(".*.partial"))) == 2
    with atomic_write(tmp_path / "a.gguf") as live:
        qbench.save_gguf(tmp_path / "a.gguf", {})
        live.write(b"later")
    assert (tmp_path / "a.gguf").read_bytes() == b"later" and len(list(tmp_path.glob(".*.partial"))) == 1


def test_inspect_pads_no_row_to_one_long_name(tmp_path, capsys):
    tensors = {name: np.zeros(1, np.float32) for name in ["t" * 60000, *map(str, range(300))]}
    qbench.save_gguf(path := tmp_path / "a.gguf", tensors, dict.fromkeys(tensors, 1))
    with pytest.raises(SystemExit):
        main(["inspect", str(path)])
    assert 120_000 < len(capsys.readouterr().out) < 2 * path.stat().st_size
