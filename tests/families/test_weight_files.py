"""Weights as people store them: pickled, in FP8, by MLX, or while a trainer saves them again."""

import json
import os
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
import transformers
from family_models import contents, edit, family_model, save_checkpoint
from safetensors.torch import load_file, save_file

from qbench._quantizer import weight_files
from qbench._quantizer.huggingface import from_huggingface
from qbench._quantizer.source import from_gguf
from qbench.gguf import _writer

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_writer, "_CHUNK_ELEMENTS", 64 * 27)  # which cut through blocks and experts


def taken_from(folder):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


@pytest.mark.parametrize("form", ["whole", "shards", "views", "legacy", "deflated", "stored"])
def test_pickled_weights_give_the_same_file(convert, tmp_path, form):
    folder = save_checkpoint(family_model("llama").bfloat16(), tmp_path / "model")
    wanted, tensors, path = contents(convert(folder)), taken_from(folder), folder / "pytorch_model.bin"
    if form == "views":  # of one storage, and with the columns apart
        flat = torch.cat([each.t().flatten() for each in tensors.values()])
        pieces = zip(tensors.items(), flat.split([each.numel() for each in tensors.values()]), strict=True)
        tensors = {key: piece.view(each.shape[::-1]).t() for (key, each), piece in pieces}
    if form == "shards":
        places = {key: f"pytorch_model-{n % 3}.bin" for n, key in enumerate(tensors)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
        for name in set(places.values()):
            torch.save({key: tensors[key] for key in places if places[key] == name}, folder / name)
    else:
        torch.save(tensors, path, _use_new_zipfile_serialization=form != "legacy")
    if form in ("deflated", "stored"):
        with zipfile.ZipFile(path) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", getattr(zipfile, f"ZIP_{form.upper()}")) as archive:
            for name, data in entries.items():
                archive.writestr(name, data)
    np.testing.assert_equal(contents(convert(folder)), wanted)


def test_a_pickle_is_read_only_by_rows(tmp_path, monkeypatch):
    values = torch.arange(1 << 20, dtype=torch.float32).view(-1, 256)
    torch.save({"first": torch.ones(3), "matrix": values}, path := tmp_path / "pytorch_model.bin")
    load, devices = torch.load, []
    monkeypatch.setattr(torch, "load", lambda *args, **more: devices.append(args[1]) or load(*args, **more))
    matrix = weight_files.stored_tensors(path)[1]
    tracemalloc.start()
    rows, peak = matrix.read(slice(4000, 4002)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert devices == ["meta"] and peak < 1 << 16
    np.testing.assert_array_equal(rows, values[4000:4002])


class Creating:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bad_pickle_is_refused(convert, tmp_path):
    tensors = taken_from(save_checkpoint(family_model("llama"), tmp_path))
    path = tmp_path / "pytorch_model.bin"
    for saved, message in [
        ({"a": Creating(tmp_path / "ran")}, "runs no code"),
        ({"m": tensors}, "state_dict"),
    ]:
        torch.save(saved, path)
        with pytest.raises(ValueError, match=message):
            convert(tmp_path)
    assert not (tmp_path / "ran").exists()
    os.truncate(path, 5000)
    with pytest.raises(ValueError, match="truncated"):
        convert(tmp_path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        convert(tmp_path)


def in_fp8(weight, block, dtype=E4M3, scale_dtype=torch.float32):
    """The codes, their scales, and the weights that they stand for. A size of 0 is the whole axis."""
    height, width = block[0] or weight.shape[-2], block[1] or weight.shape[-1]
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scales = (largest / 200).to(scale_dtype)
    each = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)
    each = each[..., : weight.shape[-2], : weight.shape[-1]]
    codes = (weight / each).to(dtype)
    return codes, scales, codes.float() * each


def compressed(**weights):
    scheme = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": scheme}}


def fine_grained(block):
    return {"quant_method": "fp8", "weight_block_size": block}


@pytest.mark.parametrize(
    ("name", "config", "block", "options"),
    [
        ("llama", fine_grained([16, 32]), (16, 32), {}),
        ("llama", fine_grained([40, 48]), (40, 48), {}),  # with short blocks at the ends
        ("llama", fine_grained([1, 32]), (1, 32), {"scale_dtype": torch.float8_e8m0fnu}),
        ("mistral3", fine_grained(None), (0, 0), {"scale_dtype": torch.bfloat16}),
        ("qwen3_moe", fine_grained([16, 32]), (16, 32), {}),
        ("granite_moe", fine_grained([16, 32]), (16, 32), {}),  # whose experts are one tensor
        ("llama", compressed(strategy="tensor"), (0, 0), {"dtype": E5M2}),
        ("mixtral", compressed(strategy="channel"), (1, 0), {"scale_dtype": torch.bfloat16}),
        ("llama", compressed(strategy="block", block_structure=[40, 48]), (40, 48), {}),
        ("llama", compressed(strategy="group", group_size=32), (1, 32), {}),
    ],
)
def test_fp8_weights_are_their_codes_times_their_scales(convert, tmp_path, name, config, block, options):
    folder = save_checkpoint(family_model(name), tmp_path / "model")
    floats = taken_from(folder)
    packed, is_fine = dict(floats), config["quant_method"] == "fp8"
    for key, weight in floats.items():
        if ("_proj" in key or "_linear" in key or ".w" in key[:-7]) and weight.ndim > 1:
            packed[key], scales, floats[key] = in_fp8(weight, block, **options)
            scales = scales.reshape(() if is_fine else 1) if block == (0, 0) else scales
            packed[f"{key}_scale_inv" if is_fine else f"{key}_scale"] = scales
            packed[key.replace("weight", "activation_scale" if is_fine else "input_scale")] = torch.ones(())
    assert len(packed) > len(floats) + 20
    save_file(floats, folder / "model.safetensors")
    wanted = contents(convert(folder))
    save_file(packed, folder / "model.safetensors")
    edit(folder, quantization_config=config)
    np.testing.assert_equal(contents(convert(folder)), wanted)


def test_fp8_is_read_as_transformers_reads_it(convert, tmp_path):
    folder = save_checkpoint(family_model("llama"), tmp_path / "model")
    tensors = taken_from(folder)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[key], tensors[f"{key}_scale_inv"], _ = in_fp8(tensors[key], (32, 16))
    save_file(tensors, folder / "model.safetensors")
    edit(folder, quantization_config=fine_grained([32, 16]))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = contents(convert(folder))[1]["blk.1.ffn_down.weight"]
    np.testing.assert_array_equal(found, theirs.model.layers[1].mlp.down_proj.weight.detach())


@pytest.mark.parametrize(
    ("changes", "scales", "message"),
    [
        ({}, torch.ones(1), "is f8_e4m3"),
        ({"quantization_config": fine_grained([32, 32])}, None, "its scale is missing"),
        ({"quantization_config": fine_grained([32, 32])}, torch.ones(5, 2), "does not fit"),
        ({"quantization_config": fine_grained([0, 32])}, None, "two positive sizes"),
        ({"quantization_config": {"quant_method": "awq"}}, None, "quantized already, with 'awq'"),
        ({"quantization_config": compressed(type="int")}, None, "quantized already, to int8"),
        ({"quantization_config": compressed(num_bits=4)}, None, "quantized already, to float4"),
        ({"quantization_config": compressed() | {"transform_config": {"config_groups": 1}}}, None, "rotated"),
        ({"quantization": {"bits": 4, "group_size": 64}}, None, "quantized already, by MLX"),
    ],
)
def test_other_quantized_checkpoints_are_refused(family, convert, tmp_path, changes, scales, message):
    folder = shutil.copytree(family("llama")[1].parent, tmp_path / "model")
    tensors, key = taken_from(folder), "model.layers.0.mlp.up_proj.weight"
    tensors |= {key: tensors[key].to(E4M3)} | ({} if scales is None else {f"{key}_scale": scales})
    save_file(tensors, folder / "model.safetensors")
    edit(folder, **changes)
    with pytest.raises(ValueError, match=message):
        convert(folder)


@pytest.mark.parametrize(("label", "turns"), [("mlx", False), ("pt", True)])
def test_mlx_shifts_qwens_norms_so_it_is_refused(family, convert, tmp_path, label, turns):
    folder = shutil.copytree(family("qwen3_5")[1].parent, tmp_path / "model")
    tensors = {k: v.mT.contiguous() if turns and "conv1d" in k else v for k, v in taken_from(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": label})
    with pytest.raises(ValueError, match="saved by MLX"):
        convert(folder)


def test_mlx_leaves_gemmas_norms_alone(family, convert, tmp_path):
    folder = shutil.copytree((path := family("gemma3")[1]).parent, tmp_path / "model")
    save_file(taken_from(folder), folder / "model.safetensors", {"format": "mlx"})
    np.testing.assert_equal(contents(convert(folder)), contents(path))


@pytest.mark.parametrize("how", ["replaced", "overwritten", "truncated", "removed"])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "model.gguf"])
def test_no_row_is_read_once_a_file_has_changed(family, tmp_path, name, how):
    folder = shutil.copytree(family("llama")[1].parent, tmp_path / "model")
    path = folder / name
    first, *_, last = (from_gguf(path) if name == "model.gguf" else from_huggingface(str(folder))).tensors
    first.read(slice(0, 1))
    if how == "replaced":
        shutil.copy2(path, tmp_path / "new").replace(path)  # with the same size and time
    elif how == "removed":
        path.unlink()
    else:
        path.write_bytes(bytes(path.stat().st_size if how == "overwritten" else 1))
    with pytest.raises(ValueError, match=f"{name} changed while"):
        last.read(slice(0, 1))
