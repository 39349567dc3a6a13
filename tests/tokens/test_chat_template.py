"""A file's chat template gives what it gives in transformers, within bounds."""

import itertools
import pickle

import jinja2
import numpy as np
import pytest
import transformers
from tiny_models import float_model, write

from qbench._families.tokens import chat
from qbench.nn import load_tokenizer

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


LANGUAGE = """\
{% set seen = namespace(count=0, self=1) %}
  {% for message in messages %}
    {% if loop.first %}{% continue %}{% elif loop.index > 3 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ message | tojson(indent=1, sort_keys=true) }}
  {% endfor %}
{{ seen.count }}{{ dict(a="<é>") | tojson(true, separators=(",", ":")) }}{{ dict.fromkeys("ab", 1) }}
{{ strftime_now("%%") }}{{ tools }}{{ documents }}{{ add_generation_prompt }}{{ pad_token }}{{ nothing }}
"""
RICH = [
    *TURNS,
    {"role": "user", "content": [{"type": "image", "image": np.zeros(2)}, {"text": "a "}], "name": None},
    {"role": "assistant", "reasoning": "hm ", "content": "so ", "score": np.float32(2)},
]
EACH = "{%% for m in messages %%}[{{ %s }}]{%% endfor %%}"


def outcome(apply, *arguments, **options):
    try:
        return apply(*arguments, **options)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        return next(kind for kind in (jinja2.TemplateError, TypeError, ValueError) if isinstance(error, kind))


@pytest.mark.parametrize(
    ("template", "turns", "options", "error"),
    [
        (LANGUAGE, RICH, {"return_assistant_tokens_mask": True}, None),
        (LANGUAGE, [RICH[1:], TURNS], {"documents": [{"title": "a"}], "add_generation_prompt": True}, None),
        (EACH % "m.content", RICH, {"continue_final_message": True}, None),
        (EACH % "m.content | trim", RICH, {"continue_final_message": True}, None),
        (EACH % "m.content", RICH[:3], {"continue_final_message": True}, None),
        (EACH % "m.thinking", RICH, {"continue_final_message": "reasoning"}, None),
        (EACH % "m.thinking", TURNS, {"continue_final_message": "thinking"}, ValueError),
        (EACH % "m.role", TURNS, {"continue_final_message": True}, ValueError),
        (EACH % "m.content[:1]", TURNS, {"continue_final_message": True}, ValueError),
        ("a", TURNS, {"tools": ["f"]}, ValueError),
        ("a", TURNS, {"documents": ["a"]}, TypeError),
        ("{{ messages.pop() }}", TURNS, {}, jinja2.TemplateError),
        ("{{ dict.clear(messages[0]) }}", TURNS, {}, jinja2.TemplateError),
        ("{{ namespace(_a=1) }}", TURNS, {}, jinja2.TemplateError),
        ("{% set n = namespace() %}{% set n._a = 1 %}", TURNS, {}, jinja2.TemplateError),
        ("{% if %}", TURNS, {}, jinja2.TemplateError),
    ],
    ids=itertools.count(),
)
def test_the_language_is_transformers_own(tokenizer, template, turns, options, error):
    options = {"chat_template": template, **options}
    wanted = outcome(transformers.PreTrainedTokenizerFast.apply_chat_template, tokenizer, turns, **options)
    assert outcome(tokenizer.apply_chat_template, turns, **options) == wanted
    assert wanted is error if error else wanted.input_ids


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
        monkeypatch.setattr(chat, "SECONDS", 0.5)
        monkeypatch.setattr(chat, "_worker", lambda pid, worker=chat._Worker(): worker)  # noqa: B008
    with pytest.raises(error, match=message):
        tokenizer.apply_chat_template(TURNS, chat_template=template)
    monkeypatch.setattr(chat, "SECONDS", 5)
    assert tokenizer.apply_chat_template(TURNS[:1], tokenize=False) == "<|im_start|>hé<|im_end|><|im_start|>"
