"""A file's chat template gives what it gives in transformers, within bounds."""

import pickle

import jinja2
import pytest
import transformers
from tiny_models import float_model, write

from qbench.nn import _chat, load_tokenizer

TURNS = [{"role": "user", "content": "hé"}, {"role": "assistant", "content": "the"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(write(tmp_path_factory.mktemp("chat") / "m.gguf", float_model("llama")))


def weather(city: str):
    """Look out of the window.

    Args:
        city: Where.
    """


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokenize": False, "continue_final_message": True},
        {"chat_template": "{{ tools | tojson }}{{ eos_token }}{{ extra }}", "tools": [weather], "extra": 3},
        {
            "chat_template": "a{% generation %}{{ messages[1].content }}{% endgeneration %}b",
            "return_assistant_tokens_mask": True,
        },
    ],
)
def test_the_result_is_transformers_own(tokenizer, options):
    wanted = transformers.PreTrainedTokenizerFast.apply_chat_template(tokenizer, TURNS, **options)
    assert tokenizer.apply_chat_template(TURNS, **options) == wanted


def test_the_tokenizer_is_saved_like_any_other(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    for copy in (transformers.AutoTokenizer.from_pretrained(tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        assert copy.apply_chat_template(TURNS) == tokenizer.apply_chat_template(TURNS)


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            ValueError,
            "seconds",
        ),
        ("{{ 9 ** (9 ** 9) }}", ValueError, "seconds"),
        ("{{ 'ab ' * 2000000 }}", ValueError, "output is past the limit"),
        ("{{ 'a'.center(10 ** 11) }}", ValueError, "MemoryError"),
        ("a" * (1 << 21), ValueError, "longer than the limit"),
        ("{{ raise_exception('roles must alternate') }}", jinja2.TemplateError, "roles must alternate"),
    ],
    ids=["loops", "one long operation", "output", "memory", "source", "its own refusal"],
)
def test_a_template_is_stopped_and_the_next_one_runs(tokenizer, monkeypatch, template, error, message):
    if message == "seconds":  # a worker of its own, which gives up sooner
        monkeypatch.setattr(_chat, "SECONDS", 0.5)
        monkeypatch.setattr(_chat, "_worker", lambda pid, worker=_chat._Worker(): worker)  # noqa: B008
    with pytest.raises(error, match=message):
        tokenizer.apply_chat_template(TURNS, chat_template=template)
    monkeypatch.setattr(_chat, "SECONDS", 5)
    assert tokenizer.apply_chat_template(TURNS[:1], tokenize=False) == "<|im_start|>hé<|im_end|><|im_start|>"
