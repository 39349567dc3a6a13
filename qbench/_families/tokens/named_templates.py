"""Chat templates that a file gives only by llama.cpp's name, as its converter does for Mistral's models."""

from __future__ import annotations

import re

# Whatever follows the stem, as in llama2-sys or granite-4.0.
_NAME = re.compile(
    r"(bailing|chatglm|chatml|command-r|deepseek|exaone|falcon|gemma|gigachat|glmedge|gpt-oss|granite|grok"
    r"|hunyuan|kimi|llama|megrez|minicpm|mistral|monarch|openchat|orion|pangu|phi|rwkv|seed_oss|smolvlm|solar"
    r"|vicuna|yandex|zephyr)[\w.-]*"
)


def _mistral(system: str, user: str, assistant: str, *, opening: str = "") -> str:
    """Each is a Jinja expression for that role's `text`. `opening` comes first, and after each answer."""
    return (
        "{{ bos_token }}{% for message in messages %}{% set text = message.content %}"
        "{% if text is not string %}{{ raise_exception('each content must be a text') }}{% endif %}"
        f"{{% if loop.first or loop.previtem.role == 'assistant' %}}{{{{ {opening!r} }}}}{{% endif %}}"
        f"{{% if message.role == 'system' %}}{{{{ {system} }}}}"
        f"{{% elif message.role == 'user' %}}{{{{ {user} }}}}"
        f"{{% elif message.role == 'assistant' %}}{{{{ {assistant} }}}}</s>"
        "{% else %}{{ raise_exception('each role must be system, user or assistant') }}{% endif %}"
        "{% endfor %}"
    )


_PARAGRAPH = r"text + '\n\n'"
TEMPLATES = {
    "mistral-v1": _mistral(_PARAGRAPH, "text + ' [/INST]'", "' ' + text", opening=" [INST] "),
    "mistral-v3": _mistral(_PARAGRAPH, "text + '[/INST]'", "' ' + text.strip()", opening="[INST] "),
    "mistral-v3-tekken": _mistral(_PARAGRAPH, "text + '[/INST]'", "text", opening="[INST]"),
    "mistral-v7": _mistral(
        "'[SYSTEM_PROMPT] ' + text + '[/SYSTEM_PROMPT]'", "'[INST] ' + text + '[/INST]'", "' ' + text"
    ),
    "mistral-v7-tekken": _mistral(
        "'[SYSTEM_PROMPT]' + text + '[/SYSTEM_PROMPT]'", "'[INST]' + text + '[/INST]'", "text"
    ),
    "chatml": (
        r"{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content }}"
        r"{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    ),
}


def check_is_no_name(template: str) -> None:
    """Run as a template, a name would take the place of every conversation."""
    if _NAME.fullmatch(template):
        raise ValueError(
            f"the chat template is only llama.cpp's name for one, {template!r:.40}. "
            f"Of those, qbench knows {', '.join(TEMPLATES)}"
        )
