"""GGUF files that are built without qbench's writer, and tiny Hugging Face models."""

import contextlib
import io
import struct

import gguf
import numpy as np

from qbench import cli


def run(*arguments):
    """A command's exit status, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            return stop.code, out.getvalue(), err.getvalue()
    raise AssertionError("the command did not exit")


def text(value):
    data = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(data)) + data


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def tensor(name, shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)


def file_bytes(keys=(), tensors=(), data=b"", version=3, alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % alignment) + data


def write_with_gguf_package(path, tensors, fill=lambda writer: None, **options):
    """A tensor is an array, or a pair of block bytes and a format's name."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    for name, value in tensors.items():
        if isinstance(value, tuple):
            writer.add_tensor(name, value[0], raw_dtype=gguf.GGMLQuantizationType[value[1].upper()])
        else:
            writer.add_tensor(name, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_with_gguf_package(path):
    """By name, each tensor's type and its values."""
    return {
        found.name: (found.tensor_type.name.lower(), np.array(gguf.dequantize(found.data, found.tensor_type)))
        for found in gguf.GGUFReader(path).tensors
    }


WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PROSE = "In 1969, 12345 people didn't think that the other weather was there.\n\n  Then the théâtre opened! "


def save_tokenizer(folder, kind="smollm"):
    """A tokenizer.json of the kind that llama.cpp calls so, with at most 384 tokens."""
    import tokenizers
    from tokenizers import normalizers, pre_tokenizers, processors

    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "vocab_size": 380, "show_progress": False}
    if kind == "sentencepiece":
        made = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
        made.pre_tokenizer = pre_tokenizers.Metaspace()
        options["special_tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        made = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind == "llama-bpe"))
        words = tokenizers.Regex(WORDS % ("" if kind == "qwen2" else "{1,3}"))
        first = {"gpt-2": [], "smollm": [pre_tokenizers.Digits(individual_digits=True)]}
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in first)
        steps = first.get(kind, [pre_tokenizers.Split(words, "isolated")])
        made.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level])
        options["initial_alphabet"] = byte_level.alphabet()
    made.train_from_iterator([PROSE], tokenizers.trainers.BpeTrainer(**options))
    if kind == "sentencepiece":  # as in Llama 2, whose bytes are ordinary tokens
        made = tokenizers.Tokenizer(made.model)
        made.add_special_tokens(options["special_tokens"][:3])
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if kind in ("sentencepiece", "llama-bpe"):
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return made


def save_model(folder, family="llama", shard_size="1GB", **settings):
    """A random transformers model, whose norms and biases are not the ones and zeros that hide mistakes."""
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {
        **sizes,
        "num_hidden_layers": 2,
        "vocab_size": 384,
        "max_position_embeddings": 256,
        **settings,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return model.eval()
