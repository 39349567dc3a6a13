"""The generated kernels on every instruction set that runs here, against the gguf package and float64."""

import io
import re
import sys

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import NATIVE, WIDE
from oracle import assert_product, gaussian, multiply, random_payload, random_tensor

import qbench
from qbench import testing
from qbench.suites.workload import COMMON_FORMATS
from qbench_kernels.codegen import isa, native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.x86 import Vnni
from qbench_kernels.cpu import configs, microkernel, plan
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.plan import Config, Problem
from qbench_kernels.formats import BY_NAME
from qbench_kernels.planes import ScaleType

BEST = isa.current()
# Formats of one scheme share their kernels.
NAMES = list({fmt.scheme: name for name, fmt in reversed(BY_NAME.items())}.values())[::-1]
PACKED, UNPACKED = Config(2, 1, False, 0, 64, 128, 512), Config(1, 2, True, 256, 32, 4, 0)

every_isa = pytest.mark.parametrize("target", NATIVE, ids=lambda target: target.name)


@every_isa
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=8)
@given(data=st.data())
def test_int8_parity(target, name, data):
    check_parity(target, name, "int8", data)


@every_isa
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=4)
@given(data=st.data())
def test_float_parity(target, name, data):
    # The plain vectors of the other instruction sets compile slowly, so their formats take turns.
    both = (PACKED, UNPACKED)
    check_parity(target, name, "float", data, both if target is BEST else [both[NAMES.index(name) % 2]])


def check_parity(target, name, precision, data, choices=(PACKED, UNPACKED)):
    w = data.draw(testing.qtensors(name))
    x = data.draw(testing.activations(w).filter(len))
    x = x[np.arange(len(x) + 1) % len(x)] if len(x) % 2 else x  # a partial tile would compile another kernel
    bias = gaussian(len(w)) * np.abs(x).max() if data.draw(st.booleans()) else None
    results = [multiply(target, w, x, precision, config, bias=bias) for config in choices]
    for y in results:
        assert_product(y, x, w, precision, bias)
    assert precision == "float" or np.array_equal(*results)


def tensor_of(name, planes):
    return qbench.QTensor.from_bytes(BY_NAME[name].from_planes(planes), name, planes.shape)


@every_isa
@pytest.mark.parametrize("name", NAMES)
def test_extreme_codes_and_scales_do_not_overflow(target, name):
    fmt = BY_NAME[name]
    planes = fmt.to_planes(random_payload(name, 8, 256))
    for bit, plane in enumerate(["codes", "group_scales", "group_mins"]):
        if levels := getattr(fmt.scheme, plane):
            ends = np.array([np.argmin(levels.values), np.argmax(levels.values)])
            planes[plane][...] = ends[np.arange(8) >> bit & 1, None, None]
    x = np.repeat(np.float32([[127], [-127]]), 256, axis=1)
    scaled, mins = planes.terms()
    y = multiply(target, planes, x, "int8", PACKED)
    assert (np.abs(y - x @ (scaled + mins).T) <= 1e-5 * np.abs(x) @ (np.abs(scaled) + np.abs(mins)).T).all()


@every_isa
@pytest.mark.parametrize("precision", ["int8", "float"])
@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q4_k", "mxfp4", "nvfp4"])
def test_the_smallest_and_largest_scales(target, name, precision):
    fmt = BY_NAME[name]
    patterns = {
        ScaleType.FP16: [0, 0x0001, 0x03FF, 0x0400, 0x8001, 0x7BFF],
        ScaleType.E8M0: [0, 1, 2, 3, 127, 150],
        ScaleType.UE4M3: [0, 1, 7, 8, 0x7E, 0x7F],
    }[fmt.scheme.scale_type]
    planes = fmt.to_planes(random_payload(name, len(patterns), 256))
    for plane in {"block_scales", "block_mins"} & set(planes.arrays):
        planes[plane][...] = np.array(patterns)[:, None, None]
    w, x = tensor_of(name, planes), gaussian(2, 256) * np.float32(1e10)
    config = PACKED if target is BEST else UNPACKED
    assert_product(multiply(target, w, x, precision, config), x, w, precision)


@pytest.mark.parametrize("config", [PACKED, UNPACKED])
@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_float_precision_keeps_the_whole_range_of_activations(name, config):
    w = random_tensor(name, 9, 256)
    x = gaussian(6, 256) * np.float32([1e-37, 1e-30, 1e30, 1e33, 0, 1])[:, None]
    x[5, ::32] = 1e20
    assert_product(multiply(BEST, w, x, "float", config), x, w, "float")


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "iq4_xs"])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(name):
    w, x = random_tensor(name, 150, 2304), gaussian(40, 2304)
    whole = multiply(BEST, w, x, "int8")
    assert_product(whole, x, w)
    for tokens, threads in [(1, 1), (1, 3), (4, 2), (8, 1), (40, 1), (40, 5)]:
        assert np.array_equal(multiply(BEST, w, x[-tokens:], "int8", threads=threads), whole[-tokens:])


@pytest.mark.parametrize("tokens", [1, 8, 130])
def test_every_candidate_gives_the_same_bits(tokens):
    w, x = random_tensor("q4_1", 150, 2304), gaussian(tokens, 2304)
    problem = Problem(BEST, Layout(BY_NAME["q4_1"].scheme, BEST.lanes), "int8", 150, 2304, tokens, 2)
    candidates = configs.candidates(problem)
    assert candidates[0] == configs.default(problem) and len(set(candidates)) > 4
    first, *others = (multiply(BEST, w, x, "int8", config) for config in candidates)
    assert_product(first, x, w)
    assert all(np.array_equal(first, other) for other in others)


def problem_of(name, tokens, target=WIDE, rows=2048):
    return Problem(target, Layout(BY_NAME[name].scheme, target.lanes), "int8", rows, 2048, tokens, 2)


def test_the_format_and_the_size_amend_the_choice():
    def default(name, tokens, **options):
        return configs.default(problem_of(name, tokens, **options))

    assert default("q4_k", 1).prefetch and not default("q4_k", 1, rows=64).prefetch
    assert default("q4_0", 64).unpack and not default("q4_0", 16).unpack and not default("q8_0", 512).unpack
    assert default("q6_k", 12).unpack and default("q4_k", 24).unpack and not default("q4_k", 12).unpack
    avx2 = isa.known()["avx2"]
    assert default("q8_0", 512, target=avx2).unpack


@pytest.mark.parametrize("target", isa.known().values(), ids=lambda target: target.name)
def test_no_batch_ends_in_a_much_narrower_tile_or_multiplies_padding(target, monkeypatch):
    monkeypatch.setattr(native, "address", lambda *key: 1)
    for tokens in range(1, 70):
        problem = problem_of("q4_0", tokens, target)
        nest = plan.Plan(problem, configs.default(problem)).nest
        widths = [nest.wide_tokens] * nest.wide_tiles + [nest.narrow_tokens] * nest.narrow_tiles
        widths += [nest.short_tokens] * bool(nest.short_tokens)
        assert sum(widths) == tokens and max(widths) - min(widths) < 2 * target.step_for(max(widths)).tokens


@pytest.mark.parametrize("tokens", [1, 4, 8, 12, 32, 128])
@pytest.mark.parametrize("target", ["avx2", "avx512vnni", "neon"])
def test_the_hints_of_a_pass_cover_all_its_weights(target, tokens):
    problem = problem_of("q6_k", tokens, isa.known()[target])
    _, tile = plan.microkernel_of(problem, configs.default(problem))
    tiles, strip_bytes = -(-tokens // tile.tokens), problem.layout.record_bytes / problem.layout.strips
    assert tiles * tile.strip_lines * 64 >= strip_bytes if tokens <= 32 else tile.strip_lines == 0


@pytest.mark.parametrize(("work", "tokens"), list(zip(configs.Work, [1, 1, 3, 7, 13, 37], strict=True)))
def test_every_choice_for_wide_vectors_gives_the_same_bits(work, tokens):
    w, x = random_tensor("q4_0", 150, 1312), gaussian(tokens, 1312)
    x[:, 5::200] *= 50
    problem = Problem(WIDE, Layout(BY_NAME["q4_0"].scheme, WIDE.lanes), "int8", 150, 1312, tokens, 2)
    tiles = {(each.panels, each.tokens, each.unpack): each for each in configs.choices(WIDE, work)}
    first, *others = (multiply(WIDE, w, x, "int8", configs.configure(problem, c)) for c in tiles.values())
    assert_product(first, x, w)
    assert others and all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("config", [PACKED, UNPACKED])
def test_loud_values_beyond_the_segments_that_have_a_bit(config):
    w, x = random_tensor("q4_0", 8, 70 * 1024 + 32), gaussian(2, 70 * 1024 + 32).clip(-2, 2)
    for columns in ([], [61 * 1024], [3, 62 * 1024, 63 * 1024 + 5, 66 * 1024], [-1]):
        loud = x.copy()
        loud[1, columns] = 1e5
        assert_product(multiply(BEST, w, loud, "int8", config), loud, w)


@pytest.mark.parametrize("target", [target for target in NATIVE if target is not BEST], ids=lambda t: t.name)
@pytest.mark.parametrize("tokens", [8, 16])
def test_the_default_tiles_of_other_instruction_sets(target, tokens):
    w, x = random_tensor("q4_0", 70, 1312), gaussian(tokens, 1312)
    assert_product(multiply(target, w, x, "int8"), x, w)


@pytest.mark.parametrize(
    ("isa_name", "instruction"),
    [
        ("avx512vnni", r"vpdpbusd.*%zmm"),
        ("avxvnni", r"vpdpbusd.*%ymm"),
        ("avx2", r"vpmaddubsw.*%ymm"),
        ("neon", r"sdot\s+v\d+\.4s"),
    ],
)
@pytest.mark.parametrize("name", ["q4_0", "q6_k", "iq4_xs"])
def test_the_assembly_holds_one_dot_instruction_for_each_quad(isa_name, instruction, name):
    target = isa.known()[isa_name]
    layout = Layout(BY_NAME[name].scheme, target.lanes)
    text = native.assembly(microkernel.int8_microkernel, target, layout, microkernel.Tile(2, 2, False))
    assert len(re.findall(instruction, text)) == 2 * 2 * layout.strip_size // 4


@pytest.mark.skipif(not isa.known()["avx2"].runs_here(), reason="needs AVX2")
@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs", "iq1_m"])
def test_vnni_scales_its_sums_rightly_in_16_bits_and_in_32(name):
    class VnniOnAvx2(Vnni):
        dot = Isa.dot

    target = VnniOnAvx2(**vars(isa.known()["avxvnni"]) | {"name": "vnni on avx2", "features": ("avx2",)})
    w, x = random_tensor(name, 24, 512), np.sign(gaussian(1, 512))
    assert_product(multiply(target, w, x, "int8", PACKED), x, w)


@pytest.mark.parametrize("isa_name", ["avx512vnni", "avxvnni"])
@pytest.mark.parametrize(("name", "precision"), [("q2_k", "int8"), ("mxfp4", "int8"), ("nvfp4", "float")])
def test_vnni_plans_compile_with_nothing_left_to_link(isa_name, name, precision, monkeypatch):
    if sys.platform != "linux" and isa.known()[isa_name].runs_here():
        pytest.skip("this host's object files are not ELF")
    objects = []
    monkeypatch.setattr(native, "address", lambda *key: objects.append(native.object_file("k", *key)) or 1)
    target = isa.known()[isa_name]
    plan.Plan(Problem(target, Layout(BY_NAME[name].scheme, target.lanes), precision, 64, 256, 2, 1), UNPACKED)
    tables = [ELFFile(io.BytesIO(code)).get_section_by_name(".symtab") for code in objects]
    assert tables
    assert not [s.name for t in tables for s in t.iter_symbols() if s.name and s["st_shndx"] == "SHN_UNDEF"]


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("name", COMMON_FORMATS)
def test_panels_are_no_larger_than_the_gguf_bytes_allow(name, lanes):
    fmt = BY_NAME[name]
    assert Layout(fmt.scheme, lanes).record_bytes <= 1.02 * lanes * fmt.row_bytes(fmt.scheme.block_size)


def test_qbench_isa_picks_an_instruction_set(monkeypatch):
    monkeypatch.setenv("QBENCH_ISA", " Portable ")
    assert isa.current().name == "portable"
    foreign = next(target for target in isa.known().values() if not target.runs_here())
    for name, reason in [(foreign.name, "this CPU cannot run"), ("mmx", "is not an instruction set")]:
        monkeypatch.setenv("QBENCH_ISA", name)
        with pytest.raises(ValueError, match=reason):
            isa.current()
