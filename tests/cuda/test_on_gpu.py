"""What only a GPU can show. Under `make gpu`, the other files here run on it too."""

import oracle
import pytest
import tiny_models
import torch
from devices import DEVICE, assert_product, doubles, each_path, gpu, inputs, needs_gpu, place, random_weights

import qbench
from qbench import nn, tune
from qbench.bench.settings import Settings
from qbench.suites import qmatmul
from qbench.suites.qmatmul_spec import MatmulSpec
from qbench_kernels.cuda import configs

pytestmark = needs_gpu


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_candidate(name, dtype):
    from qbench_kernels.cuda import fused

    w = random_weights(name, 515, 4352)
    matrix = w.to("cuda")._storage.matrix
    for tokens in (1, 16, 100):
        x, problem = (
            inputs(tokens, 4352, dtype=dtype),
            configs.Problem(gpu(), *w.shape, tokens, dtype.itemsize == 4),
        )
        for config in configs.candidates(problem):
            y = x.new_full((tokens, 515), torch.nan)
            fused.multiply(x, matrix, None, y, problem, config)
            assert_product(y, x, w)


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_full_size_product_repeats_bit_for_bit(name, dtype):
    """A race shows only on a busy GPU. Equal rows in different programs must agree too."""
    from qbench_kernels.cuda import fused

    block, rows, cols = random_weights(name, 256, 11008), 4096, 11008
    w = qbench.QTensor.from_bytes(block.to_bytes() * (rows // len(block)), name, (rows, cols))
    matrix = w.to("cuda")._storage.matrix
    for tokens in (1, 16, 32, 64, 200):
        x, problem = inputs(tokens, cols, dtype=dtype), configs.Problem(gpu(), rows, cols, tokens, False)
        for config in configs.candidates(problem):
            product, results = (
                fused.prepare(matrix, problem, config),
                x.new_full((50, tokens, rows), torch.nan),
            )
            for y in results:
                product(x, None, y)
            assert_product(results[0, :, : len(block)], x, block)
            assert (results == results[0]).all(), config
            if not isinstance(config, configs.Decode):  # cuBLAS promises no such thing
                assert (results[0] == results[0, :, : len(block)].repeat(1, rows // len(block))).all(), config


@each_path
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_calls_never_wait_and_can_be_captured(path, tokens):
    on_cpu = random_weights("q4_k", 256, 1024)
    w, x = place(on_cpu, path), inputs(tokens, 1024, dtype=torch.float16)
    experts, embedding = qbench.QTensor._wrap(w._storage, (4, 64, 1024)), nn.QEmbedding(w)
    ids = torch.randint(4, (tokens, 2), device=DEVICE)

    def calls():
        y = qbench.qmatmul(x, w)
        return y, qbench.qmatmul_experts(x, experts, ids), embedding(ids), w._storage.multiply_transposed(y)

    calls()
    torch.cuda.set_sync_debug_mode("error")
    try:
        calls()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a stream of its own, so a launch on any other would fail
        captured = calls()
    x.copy_(inputs(tokens, 1024, seed=7))
    ids.copy_(3 - ids)
    graph.replay()
    assert_product(captured[0], x, on_cpu)
    for found, expected in zip(captured, calls(), strict=True):
        torch.testing.assert_close(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_own_device():
    w, x = random_weights("q4_0", 64, 256), inputs(4, 256).to("cuda:1")
    assert_product(qbench.qmatmul(x, w.to("cuda:0").to("cuda:1")), x, w)
    with pytest.raises(ValueError, match="x is on cuda:1, but w is on cuda:0"):
        qbench.qmatmul(x, w.to("cuda:0"))


def test_weights_stay_packed():
    w, before = random_weights("q4_k", 4096, 4096), torch.cuda.memory_allocated()
    moved = w.to("cuda")
    assert torch.cuda.memory_allocated() - before <= 1.1 * w.nbytes + 2**20  # and tables, once for a format
    assert moved.to("cuda") is moved and qbench.quantize(inputs(4, 32), "q4_0").device == "cuda:0"


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_load_gguf(model_type, tmp_path):
    pytest.importorskip("transformers")
    path = tmp_path / "model.gguf"
    tiny_models.write(path, tiny_models.float_model(model_type))
    with torch.no_grad():
        expected = nn.load_gguf(path, precision="float")(tiny_models.IDS).logits
        found = nn.load_gguf(path, device="cuda")(tiny_models.IDS.cuda()).logits
    assert oracle.nmse(doubles(found), doubles(expected)) <= 1e-6


def test_the_suite_tunes_and_times(monkeypatch, tmp_path):
    monkeypatch.setenv("QBENCH_CACHE_DIR", str(tmp_path))
    spec = MatmulSpec([(1024, 1024)], ["q4_0"], [1, 16], [1], tune=True, device="cuda")
    results = [result for results in qmatmul.run(spec, Settings(seconds=0.05)) for result in results]
    assert all(result.timing and not result.failed for result in results)
    assert all(result.counters["eager_seconds"] > 0 for result in results)
    assert [winner.skipped for winner in tune.winners()] == [{}, {}]
