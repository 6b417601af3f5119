"""Tiny random models that often call tools, because a whole call is one of their likeliest tokens."""

import json

import torch
from tiny import TURN_END, make_config, make_tokenizer
from transformers import AutoModelForCausalLM

from selfcast.rollouts.runner import Runner

_QWEN = """{% if tools %}<s>system
Tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}<end>
{% endif %}{% for message in messages %}{% if message.role == 'tool' %}
{%- if messages[loop.index0 - 1].role != 'tool' %}<s>user{% endif %}{{ '\\n' }}<tool_response>
{{ message.content }}
</tool_response>{% if loop.last or messages[loop.index0 + 1].role != 'tool' %}<end>
{% endif %}{% else %}<s>{{ message.role }}
CONTENT{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>
{% endif %}{% endfor %}{% if add_generation_prompt %}<s>assistant
OPENING{% endif %}"""
_LAST_THINKING = (
    "{% if loop.last and message.role == 'assistant' %}<think>\n\n</think>{% endif %}"
    "{{ message.content.split('</think>')[-1] }}"
)
_ADDITIONS = [{"a": a, "b": 2 * a} for a in (1, 20, 300)]
TEMPLATES = {
    "qwen": _QWEN.replace("CONTENT", "{{ message.content }}").replace("OPENING", ""),
    "forgetful": _QWEN.replace("CONTENT", _LAST_THINKING).replace("OPENING", "<think>\n"),
    "llama": """<s>{% if tools %}[system]{% for tool in tools %} {{ tool.function.name }}{% endfor %}<end>{% endif %}
{%- for message in messages %}{% if message.tool_calls %}{% set call = message.tool_calls[0].function %}
{%- if message.tool_calls | length > 1 %}{{ raise_exception('one call at once') }}{% endif -%}
[assistant]{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{%- elif message.role == 'tool' %}[ipython]{{ message.content | tojson }}
{%- else %}[{{ message.role }}]{{ message.content | trim }}{% endif %}<end>{% endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}""",
}


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def written_call(style, name="add", **arguments):
    if style == "llama":
        return json.dumps({"name": name, "parameters": arguments})
    call = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
    return f"So.</think>{call}" if style == "forgetful" else call


def calling_tokenizer(style, calls=_ADDITIONS):
    """A style that has no template above gets one that knows nothing of tools, or as `base` none."""
    tokenizer = make_tokenizer(chat=style != "base")
    tokenizer.chat_template = TEMPLATES.get(style, tokenizer.chat_template)
    tokenizer.add_tokens([written_call(style, **call) for call in calls])
    return tokenizer


def make_calling_model(folder, style="qwen", architecture="llama", calls=_ADDITIONS, **overrides):
    torch.manual_seed(0)
    tokenizer = calling_tokenizer(style, calls)
    model = AutoModelForCausalLM.from_config(make_config(architecture, tie_word_embeddings=False, **overrides))
    with torch.no_grad():  # One steady feature stands in for a bias of the output layer.
        model.get_input_embeddings().weight[:, 0] = 12
        model.get_output_embeddings().weight[:, 0] = 0
        model.get_output_embeddings().weight[len(tokenizer) - len(calls) : len(tokenizer), 0] = 1.1
        model.get_output_embeddings().weight[TURN_END, 0] = 1.3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def parity(completions, **_):
    """A reward that differs among rollouts."""
    return [len(json.dumps(messages)) % 2 for messages in completions]


def watch_rollouts(monkeypatch):
    """The trajectories of each batch that is rewarded."""
    seen, run = [], Runner.run

    def watched(*arguments):
        groups = run(*arguments)
        seen.append([one for group in groups for one in group.trajectories])
        return groups

    monkeypatch.setattr(Runner, "run", watched)
    return seen
