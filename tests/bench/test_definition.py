import numpy as np
import pytest
import torch

import qbench
from qbench import bench
from qbench.bench import inputs, sources


def nothing(**_):
    raise AssertionError("listing must not make a case")


def names(benchmarks, **filters):
    return [each.name for each in sources.select(benchmarks, **filters)]


def test_names_have_a_long_and_a_short_form():
    rows = [{"M": 8, "N": 2, "K": 1, "device": "cpu"}, {"T": True, "F": False, "S": (2, 3), "D": torch.half}]
    found = bench.benchmark(rows, name="add")(nothing).instances()
    assert [each.name for each in found] == ["add_M8_N2_K1_cpu", "add_T1_F0_S2x3_Dfloat16"]
    assert [each.short_name for each in found] == ["add_8_2_1_cpu", "add_1_0_2x3_float16"]


def test_a_product_keeps_tuples_whole():
    found = bench.product(shape=(2, 3), n=range(2), mode="ab", tags="short")
    assert [(each.parameters, each.tags) for each in found] == [
        ({"shape": (2, 3), "n": n, "mode": "ab"}, ("short",)) for n in (0, 1)
    ]


def test_a_sample_is_seeded_distinct_and_never_builds_the_product():
    def drawn(seed):
        return [
            tuple(each.parameters.values()) for each in bench.sample(3, seed=seed, a=range(10**9), b=[1, 2])
        ]

    assert drawn(0) == [(420571580, 1), (511274721, 1), (844421851, 2)]
    assert drawn(1) != drawn(0)
    assert len({each.parameters["a"] for each in bench.sample(5, a=range(5))}) == 5


def test_a_configuration_listed_twice_runs_once_with_both_tags():
    listed = bench.product(n=1, tags="short") + bench.product(n=[1, 2], tags="long")
    assert [each.tags for each in bench.benchmark(listed)(nothing).configs] == [("short", "long"), ("long",)]


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda: bench.sample(3, a=[1, 2]), "cannot sample 3"),
        (lambda: bench.product(a=[]), "a has no values"),
        (lambda: bench.configs([1, 2]), "a dict of parameters"),
        (lambda: bench.benchmark([{"a": object()}])(nothing), "no stable name"),
        (lambda: bench.benchmark([{"a": np.ones(2)}])(nothing), "no stable name"),
        (lambda: bench.benchmark([{"a": 1}, {"a": "1"}])(nothing), "both named nothing_a1"),
        (lambda: bench.benchmark([{"a": 1}])(lambda b: b), "cannot take the parameters"),
        (lambda: bench.Case(np.ones(2)), "execute must be a function"),
        (lambda: bench.random(2, "flaot32"), "did you mean float32"),
        (lambda: bench.run(nothing), "run takes"),
    ],
)
def test_mistakes_are_named(define, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        define()


def test_filters():
    listed = bench.product(M=8, device=["cpu", "cuda:1"], tags="short") + bench.product(M=80, tags="long")
    both = [bench.benchmark(listed, name=name)(nothing) for name in ("add", "addmm")]
    assert names(both, names=["add"]) == ["add_M8_cpu", "add_M8_cuda:1", "add_M80"]
    assert names(both, names=["add_8_cpu", "mm_m80"]) == ["add_M8_cpu", "addmm_M80"]
    assert names(both, names=["*mm*"], tags=["short"], devices=["cuda"]) == ["addmm_M8_cuda:1"]
    for filters, cause in [
        ({"names": ["admm"]}, "did you mean addmm"),
        ({"tags": ["shrot"]}, "did you mean short"),
        ({"tags": ["long"], "devices": ["cuda"]}, "no case matches them all"),
    ]:
        with pytest.raises(ValueError, match=cause):
            names(both, **filters)


def test_parameters_can_be_set_from_text():
    defined = [bench.benchmark(bench.product(shape=(2, 3), n=[1, 2], on=True), name="f")(nothing)]
    changed = sources.with_parameters(defined, {"shape": ["4×5"], "n": ["7"], "on": ["0", "true"]})
    assert names(changed) == ["f_shape4x5_n7_on0", "f_shape4x5_n7_on1"]
    for changes, cause in [({"shap": ["1"]}, "did you mean shape"), ({"n": ["x"]}, "cannot set n to 'x'")]:
        with pytest.raises(ValueError, match=cause):
            sources.with_parameters(defined, changes)


@pytest.mark.parametrize("name", ["bool", "int8", "uint8", "int64", "bfloat16", "float64", "complex64"])
def test_random_inputs_are_the_same_in_every_case_and_both_libraries(name):
    with inputs.scope("cpu", backward=False):
        first, second = bench.random((4, 8), name), bench.random((4, 8), name)
    with inputs.scope("cpu", backward=False):
        array = bench.random((4, 8), np.dtype(name))
    assert (first.dtype, array.dtype) == (getattr(torch, name), np.dtype(name))
    assert not torch.equal(first, second)
    assert first.tolist() == array.tolist()


def test_random_ranges_formats_and_gradients():
    uniform = bench.random(1000, low=2, high=3)
    assert 2 <= uniform.min() < 2.1 < 2.9 < uniform.max() <= 3
    assert isinstance(bench.random((2, 32), "q4_0"), qbench.QTensor)
    with inputs.scope("cpu", backward=True):
        assert [bench.random((), name).requires_grad for name in ("float32", "int32")] == [True, False]


TOML = """\
version = 1

[[benchmark]]
operator = ["torch.add", "numpy.add", "aten::add"]
inputs = [[8, 2], { shape = [2], dtype = "float64" }]
outputs = [[8, 2]]

[[benchmark]]
operator = "cat"
inputs = [{ list = [[2, 3], [2, 1]] }, { value = 1 }]
outputs = [[2, 5]]

[[benchmark]]
arguments = { dim = -1 }
backward = true
inputs = [[4, 8]]
operator = "softmax"
"""


@pytest.mark.parametrize("saved", [TOML.encode(), TOML.replace("\n", "\r\n").encode("utf-8-sig")])
def test_benchmarks_declared_in_toml(tmp_path, saved):
    (tmp_path / "ops.toml").write_bytes(saved)
    results = bench.run(*sources.load(str(tmp_path / "ops.toml")), iterations=1)
    assert [(each.name, bool(each.timing)) for each in results] == [
        *((f"add_in8x2-2:float64_cpu/{name}", True) for name in ("torch.add", "numpy.add", "aten::add")),
        ("cat_in2x3+2x1-1_cpu", False),
        ("softmax_in4x8_dim-1_cpu", True),
        ("softmax_in4x8_dim-1_cpu_backward", True),
    ]
    assert "the shapes [(2, 4)], but [(2, 5)] were declared" in results[3].message


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"softmax"', '"sofmax"', "benchmark 3: operator: unknown operator 'sofmax'; did you mean softmax"),
        ('"numpy.add"', '"nunpy.add"', "did you mean numpy.add"),
        ('"aten::add"', '"aten::addd"', "did you mean aten::add"),
        ('"numpy.add"', '"os.system"', "unknown operator"),
        ("arguments", "argumnets", "unknown field 'argumnets'; did you mean arguments"),
        ("inputs = [[4, 8]]", "", "benchmark 3: the field inputs is missing"),
        ("[[4, 8]]", "[4, 8]", r"inputs\[0\]: a shape is a list of sizes"),
        ("float64", "float65", r"benchmark 1: inputs\[1\]: dtype: unknown dtype"),
        ("true", '"yes"', "backward: must be true or false"),
        ("version = 1", "version = 2", "version"),
        ("= true", "=", "line 15"),
    ],
)
def test_broken_toml_names_the_file_and_the_field(tmp_path, old, new, cause):
    (tmp_path / "ops.toml").write_text(TOML.replace(old, new))
    with pytest.raises(ValueError, match=rf"ops\.toml: .*{cause}"):
        sources.load(str(tmp_path / "ops.toml"))


def test_a_size_may_be_a_numpy_integer():
    assert bench.random(np.int64(3)).shape == (3,)


def test_declared_operators_take_a_dtype_by_name_and_inputs_without_a_gradient():
    total = bench.operator(["sum", "numpy.sum"], [(3, 4)], arguments={"dtype": "float64"})
    statistics = {"shape": [4], "low": 1, "requires_grad": False}
    norm = bench.operator("batch_norm", [(3, 4), statistics, statistics], backward=True)
    assert [entry.message for entry in bench.run(total, norm, iterations=1)] == [""] * 4
