"""Threads, forks, imports and the kernel cache, in processes of their own where that matters."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import vocabularies
from oracle import assert_qmatmul, gaussian, random_tensor

import qbench

PRELUDE = """
import os, sys, numpy as np, qbench
qbench.set_num_threads(2)
block = np.frombuffer(np.float16(0.5).tobytes() + bytes([3] * 32), np.uint8)
w = qbench.QTensor.from_bytes(np.tile(block, 512 * 32), "q8_0", (512, 1024))
def check():
    np.testing.assert_allclose(qbench.qmatmul(np.ones((2, 1024), "f4"), w), 1536, rtol=1e-5)
"""


def start(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    for process in processes:
        errors = process.communicate(timeout=600)[1]
        assert process.returncode == 0, errors


def test_four_threads_call_at_once():
    inputs = [gaussian(1 + index % 2, 1024, seed=index) for index in range(4)]
    expected = [assert_qmatmul(x, random_tensor("q4_0", 512, 1024)) for x in inputs]
    w = random_tensor("q4_0", 512, 1024)  # its first call is among those that race

    def agrees(x, y):
        return all(np.array_equal(qbench.qmatmul(x, w), y) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, inputs, expected))


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2", 10**6])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises((ValueError, TypeError), match="thread count"):
        qbench.set_num_threads(count)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_right_answers():
    program = """
check()
if not (child := os.fork()):
    check()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
check()
"""
    finish(start(PRELUDE + program))


def test_torch_keeps_its_thread_count():
    program = "import torch; torch.set_num_threads(3); check(); assert torch.get_num_threads() == 3"
    finish(start(PRELUDE + program))


def test_import_compiles_nothing_and_leaves_torch_out(tmp_path):
    finish(start("import sys, qbench; assert 'torch' not in sys.modules", QBENCH_CACHE_DIR=str(tmp_path)))
    assert not list(tmp_path.iterdir())


def test_a_file_gets_from_text_to_a_product_without_slow_imports(tmp_path):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabularies.bpe("qwen2").items()}
    metadata |= {"general.architecture": "llama", "tokenizer.chat_template": "{{ messages[0].content }}"}
    tensors = {"w": random_tensor("q4_0", 32, 256), "unused": np.ones(4, ml_dtypes.bfloat16)}
    qbench.save_gguf(tmp_path / "m.gguf", tensors, metadata)
    program = """
import os, sys, numpy as np, qbench
from qbench import _families
from qbench._families.tokens.codec import Codec
file = qbench.open_gguf(os.environ["MODEL"])
_families.of_file(file.metadata)
Codec(file.metadata).encode_chat([{"role": "user", "content": "a"}])
w = file.tensors["w"][::-1]
qbench.qmatmul(np.ones(256, "f4"), w), w.dequantize()
slow = {"gguf", "jinja2", "ml_dtypes", "numba", "scipy", "torch", "transformers"} & set(sys.modules)
assert not slow, slow
"""
    finish(start(program, MODEL=str(tmp_path / "m.gguf")))


def test_a_cache_that_is_shared_and_then_truncated(tmp_path):
    finish(*(start(PRELUDE + "check()", QBENCH_CACHE_DIR=str(tmp_path)) for _ in range(2)))
    sizes = {entry: entry.stat().st_size for entry in tmp_path.glob("kernels-*/*")}
    assert sizes
    for entry, size in sizes.items():
        os.truncate(entry, size // 2)
    finish(start(PRELUDE + "check()", QBENCH_CACHE_DIR=str(tmp_path)))
    assert all(entry.stat().st_size > size // 2 for entry, size in sizes.items())
