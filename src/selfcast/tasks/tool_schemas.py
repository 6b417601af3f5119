"""Describing tools to a model whose chat template may know nothing of them."""

import json
from collections.abc import Sequence
from typing import Any

from selfcast.tasks.problem import Message

Schema = dict[str, Any]  # It describes a tool to the model.

_TOOLS_IN_WORDS = """You may call these tools:
{tools}

To call one, write this and end your reply. Its result comes in the next message.
<tool_call>
{"name": "the tool's name", "arguments": {"an argument's name": "its value"}}
</tool_call>"""


def with_tools_in_words(messages: Sequence[Message], tools: Sequence[Schema]) -> list[Message]:
    """They go into the first message, whichever role it has, since not every template takes a system message."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    first, *others = messages
    return [first | {"content": f"{_TOOLS_IN_WORDS.replace('{tools}', listed)}\n\n{first['content']}"}, *others]


def made_up_schema(name: str) -> Schema:
    """It serves to see what a chat template does with tools."""
    parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "-"}}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "-", "parameters": parameters}}
