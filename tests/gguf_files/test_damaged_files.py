import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf_samples import array, file_bytes, key, run, tensor, text, write_with_gguf_package

import qbench

HUGE = 1 << 60
SOUND = file_bytes(
    [
        key("general.alignment", 4, struct.pack("<I", 32)),
        key("split.count", 2, b"\1\0"),
        key("tokens", 9, array(8, 2, text("one") + text("two"))),
        key("nested", 9, array(9, 2, array(7, 1, b"\1") + array(6, 0))),
    ],
    [tensor("first", (2, 4)), tensor("second", (2, 32), 8, 32), tensor("third", (16,), 30, 128)],
    bytes(160),
)
BAD_FILES = {
    "the file is empty": b"",
    "an HTML page": b"\n<!DOCTYPE html><html><body>404</body></html>",
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "a safetensors file": struct.pack("<Q", 2) + b"{}",
    "a ZIP archive": b"PK\3\4" + bytes(40),
    "a JSON document": b'{"error": "no"}',
    "text, which starts with 'Entry not found'": b"Entry not found",
    "unfinished download": bytes(4096),
    "version 1,": file_bytes(version=1),
    "version 4,": file_bytes(version=4),
    "'a' and 'b' overlap": file_bytes([], [tensor("a", (16,)), tensor("b", (8,), 0, 32)], bytes(64)),
    "'a' appears twice": file_bytes([], [tensor("a", (8,)), tensor("a", (8,), 0, 32)], bytes(64)),
    "'k' appears twice": file_bytes([key("k", 0, b"\0")] * 2),
    "'a' does not start at a multiple": file_bytes([], [tensor("a", (1,), 0, 4)], bytes(64)),
    "'a' has rows of 33": file_bytes([], [tensor("a", (33,), 8)], bytes(64)),
    "'k' has the unknown value type 13": file_bytes([key("k", 13, b"")]),
    "alignment must be": file_bytes([key("general.alignment", 4, bytes(4))]),
    "split.count must be an integer": file_bytes([key("split.count", 8, text("2"))]),
    "tensors, past the limit": b"GGUF" + struct.pack("<IQQ", 3, HUGE, 0),
    "keys, past the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, HUGE),
    "text, past the limit": file_bytes([key("k", 9, array(8, 1, struct.pack("<Q", HUGE)))]),
    "items, past the limit": file_bytes([key("k", 9, array(0, HUGE))]),
    "in the metadata value 'numbers'": file_bytes([key("numbers", 9, array(12, 1 << 24))]),
    "in the metadata value 'texts'": file_bytes([key("texts", 9, array(8, 1 << 24))]),
    "nests arrays past the limit": file_bytes([key("k", 9, array(9, 1) * 5000)]),
    "6 dimensions, past the limit": file_bytes([], [tensor("a", (1,) * 6)], bytes(32)),
    "limit of 2.48 elements": file_bytes([], [tensor("a", (HUGE, 0, HUGE))]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_before_anything_is_allocated(path, message):
    path.write_bytes(BAD_FILES[message])
    open_gguf = qbench.open_gguf
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
            open_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_big_endian_file_is_named(path):
    write_with_gguf_package(path, {"w": np.ones(4, np.float32)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="big-endian"):
        qbench.open_gguf(path)


def test_a_file_cut_anywhere_is_called_truncated(path):
    data_start = len(SOUND) - 160
    ends = {"first": data_start + 32, "second": data_start + 100, "third": len(SOUND)}
    path.write_bytes(SOUND)
    for size in range(len(SOUND) - 1, 0, -1):
        os.truncate(path, size)
        cut = next(name for name, end in ends.items() if size < end)
        with pytest.raises(ValueError, match="truncated" + f": tensor '{cut}'" * (size >= data_start)):
            qbench.open_gguf(path)


def test_an_unknown_type_spoils_only_its_own_tensor(path):
    path.write_bytes(file_bytes([], [tensor("new", (8,), 999), tensor("old", (8,), 24, 32)], b"\1" * 64))
    tensors = qbench.open_gguf(path).tensors
    assert "new" in tensors
    assert tensors["old"].tolist() == [1] * 8
    with pytest.raises(ValueError, match="'new' has the unknown type id 999"):
        tensors["new"]


def test_inspect_reports_a_bad_file_without_a_traceback(path):
    assert run("inspect", path) == (2, "", f"Error: there is no file {path}\n")
    assert "a folder" in run("inspect", path.parent)[2]
    path.write_bytes(SOUND[:-1])
    status, out, err = run("inspect", path)
    assert (status, out) == (2, "")
    assert "'third' is the first that is cut" in err


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice((1, 1, 2, 4))):
        at, width = generator.randrange(4, len(data) - 160), generator.choice((1, 1, 4, 8))
        edge = (1 << generator.randrange(8 * width + 1)) - 1
        value = generator.choice((0, generator.randrange(45), edge, generator.getrandbits(8 * width)))
        replaced = width if generator.random() < 0.9 else generator.randrange(9)
        data[at : at + replaced] = value.to_bytes(width, "little")
    return data


def test_fuzzed_files_are_refused_or_fully_usable(path):
    """QBENCH_FUZZ_RUNS asks for a longer run."""
    generator, opened, refusals = random.Random(0), 0, []
    for _ in range(int(os.environ.get("QBENCH_FUZZ_RUNS", 3000))):
        path.unlink(missing_ok=True)
        path.write_bytes(mutated(SOUND, generator))
        try:
            file = qbench.open_gguf(path)
            tensors = dict(file.tensors)
        except ValueError as error:
            refusals.append(str(error))
            continue
        opened += 1
        for name, found in tensors.items():
            content = found.to_bytes() if isinstance(found, qbench.QTensor) else found.tobytes()
            assert len(content) == file.tensors.infos[name].nbytes <= len(SOUND) + 32
        if opened % 20 == 0:
            assert run("inspect", path)[0] == 0
            qbench.save_gguf(path, tensors, file.metadata)
            assert repr(qbench.open_gguf(path).metadata) == repr(file.metadata)
    assert min(opened, len(refusals)) > 100
    # Ours, and none that leaked from NumPy or struct.
    ours = (
        "truncated|claims|unknown|twice|overlap|multiple|version|split|must be|nests|without any|big-endian"
    )
    assert not [message for message in refusals if not any(word in message for word in ours.split("|"))]
