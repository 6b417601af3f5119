"""Finding the final answer in a response."""

import re

_BOX_TOKEN = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]")
_STATED = re.compile(r"\banswer(?: is\b:?|\**:)\**\s*(?=([^\n]{1,300}))", re.IGNORECASE)
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)")


def after_reasoning(response: str) -> str:
    """What follows the thinking; nothing if it never ends."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def final_answer(response: str) -> str | None:
    """The last box that is not empty, or else the last stated answer. A cut-off last box leaves no answer."""
    text = after_reasoning(response)
    answer, start, depth = None, 0, 0
    for token in _BOX_TOKEN.finditer(text):
        if token["box"]:
            start, depth = token.end(), 1
        elif depth and token[0] in "{}":
            depth += 1 if token[0] == "{" else -1
            if not depth:
                answer = text[start : token.start()].strip() or answer
    if depth or answer:
        return None if depth else answer
    stated = _STATED.findall(text)
    return stated[-1].strip(" .*$") if stated else None


def last_number(response: str) -> str | None:
    numbers = _NUMBER.findall(after_reasoning(response).replace("−", "-"))
    return numbers[-1] if numbers else None
