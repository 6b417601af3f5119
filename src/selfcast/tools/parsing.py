"""Reading the calls in a turn of a model that declares no way to do so."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from selfcast.tasks.tool_schemas import Schema
from selfcast.tools.turns import UNKNOWN, Call

CALL_END = "</tool_call>"
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]{1,200})>")  # Qwen3-Coder and Qwen3.5 write this inside the tags.
_PARAMETER = re.compile(r"<parameter=([^>\n]{1,200})>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)
_BARE = re.compile(r'\s*(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type":\s*"function",\s*)?"name"\s*:)')
_BARE_ARGUMENTS = re.compile(r'"(?:parameters|arguments)"\s*:')


def read_calls(reply: str, tools: Sequence[Schema]) -> tuple[str, list[Call]]:
    """What the reply says besides its calls, and the calls. Llama's whole reply is one call, without tags."""
    if (bare := _BARE.match(reply)) and _BARE_ARGUMENTS.search(reply):
        return "", [_from_json(reply[bare.end() :])]
    bodies = _TAGGED.findall(reply)
    calls = [_from_tags(body, tools) if _FUNCTION.match(body) else _from_json(body) for body in bodies]
    return (_TAGGED.sub("", reply).strip() if calls else reply), calls


def as_call(written: Any) -> Call:
    if not (isinstance(written, Mapping) and isinstance(written.get("name"), str)):
        return Call(UNKNOWN, {}, 'a call must be a JSON object with "name" and "arguments"')
    arguments = written.get("arguments", written.get("parameters"))
    with suppress(TypeError, ValueError, RecursionError):  # OpenAI's form has them as text.
        arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping | None):
        return Call(written["name"], {}, "the arguments must be a JSON object")
    return Call(written["name"], arguments or {})


def _from_json(body: str) -> Call:
    try:
        return as_call(json.loads(body, strict=False))
    except (ValueError, RecursionError) as error:
        return Call(UNKNOWN, {}, f"the call is not valid JSON: {error}")


def _from_tags(body: str, tools: Sequence[Schema]) -> Call:
    """Values are not quoted here, so only the tool's schema tells a text from a number."""
    name, arguments = _FUNCTION.findall(body)[0], dict(_PARAMETER.findall(body))
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    properties = functions.get(name, {}).get("parameters", {}).get("properties", {})
    for key, value in arguments.items():
        if "string" not in properties.get(key, {}).get("type", ""):
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return Call(name, arguments)
