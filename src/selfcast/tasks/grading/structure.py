"""The shape of an answer: a list, a tuple, intervals, a matrix or a relation, with plain text at the leaves."""

import itertools
import re
from dataclasses import dataclass

from selfcast.tasks.grading.notation import WORD, spelling


@dataclass(frozen=True)
class Unordered:
    items: list["Answer"]
    kind: str  # "list", "set" or "union"


@dataclass(frozen=True)
class Ordered:
    items: list["Answer"]
    brackets: str  # such as "[)"; an open interval looks like a pair, and is one here


@dataclass(frozen=True)
class Relation:
    left: str
    sign: str  # one of = ≠ < ≤
    right: str


@dataclass(frozen=True)
class Named:
    """`x = 3`, or `x > 3` as the interval that it gives x."""

    name: str
    value: "Answer"
    relation: Relation | None = None


Answer = str | Unordered | Ordered | Relation | Named

_MAX_SIGNS = 3  # each ± doubles the values
_SIGN = re.compile(r"\\(pm|mp)(?![a-z]{2})")  # not \pmod
_INFINITY = "\\infty"
_SEPARATOR = rf"(?:(?:[,;⏎]|{WORD}?(?<![\\a-zA-Z])(?:or|and|OR)(?![a-zA-Z])|\\lor\b)\s*)+"
_THOUSANDS = re.compile(r"(?<![\d.,(\[])(?<!\\\{)[1-9]\d{0,2}(?:,\d{3})+(?![\d)\]]|,\d|\\\})")
_LETTER = r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_(?:\w|\{[\w,\\]+\}))?'*"
_VARIABLE = re.compile(_LETTER)
_NAME = re.compile(rf"{_LETTER}(?:\^\{{-1\}})?(?:\([^()]+\))?|(?:m?\\angle)?[a-zA-Z]+|\({_LETTER}(?:,{_LETTER})+\)")
_MATRIX = re.compile(
    r"([^&=]*?)[(\[]?\s*\\begin\{([pbB]?matrix|smallmatrix|array)\}(?:\{[lcr ]+\})?(.*)\\end\{\2\}\s*[)\]]?"
)
_ALL_REALS = re.compile(r"\\mathbb\{?R\}?|(?i:all)?(?i:real)(?:s|numbers)")
_FLIPPED = {"<": ">", "≤": "≥", ">": "<", "≥": "≤"}


def join_thousands(text: str) -> str:
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)


def parse(text: str) -> Answer:
    """The shape of normalized text."""
    parts = [part for part in _split(text, _SEPARATOR)[::2] if part]
    if len(parts) > 1 and (text.rstrip().endswith(parts[-1])):
        items = [item for part in parts for item in _listed(parse(part))]
        return _combine_intervals(items, either=bool(re.search(r"\bor\b|\\lor", text))) or Unordered(items, "list")
    text = text.strip()
    if inner := _inside(text, "\\{", "\\}"):
        builder = re.fullmatch(r"[a-z]\s*(?:\\in\s*\\mathbb\{R\}\s*)?[|:](.+)", inner)
        return parse(builder[1]) if builder else Unordered(_listed(parse(inner)), "set")
    if 0 < len(_SIGN.findall(text)) <= _MAX_SIGNS and "\\{" not in text:
        return Unordered([parse(choice) for choice in _sign_choices(text)], "list")
    if len(sides := _split(text, r"[=<>≤≥≠]|\\approx|\\in(?![a-z])")) > 1:
        return _relation(sides[::2], sides[1::2]) or text
    if len(parts := _split(text, r"\\cup")[::2]) > 1:
        return Unordered([parse(part) for part in parts], "union")
    if _ALL_REALS.fullmatch(spelling(text)):
        return Ordered(["-" + _INFINITY, _INFINITY], "()")
    if hole := re.fullmatch(r"\\mathbb\{R\}(?:\\setminus|\\backslash|-)\\\{([^,]+)\\\}", spelling(text)):
        return _all_but(hole[1])
    if matrix := _MATRIX.fullmatch(text):
        return _matrix(matrix[1].strip(), matrix[3])
    return _bracketed(text)


def unnamed(answer: Answer) -> Answer:
    return answer.value if isinstance(answer, Named) else answer


def _split(text: str, separator: str) -> list[str]:
    """Parts and separators in turn, split only outside all brackets."""
    pieces, start, depth = [], 0, 0
    for token in re.finditer(rf"({separator})|([(\[{{]|\\begin)|[)\]}}]|\\end", text):
        if not token[1]:
            depth += 1 if token[2] else -1
        elif not depth:
            pieces += [text[start : token.start()].strip(), token[1]]
            start = token.end()
    return [*pieces, text[start:].strip()]


def _inside(text: str, opening: str | tuple[str, ...], closing: str | tuple[str, ...]) -> str:
    """What one pair of brackets around all the text holds, if there is such a pair."""
    if not (text.startswith(opening) and text.endswith(closing)):
        return ""
    width = 2 if text[0] == "\\" else 1
    inner = text[width:-width]
    depths = itertools.accumulate((character in "([{") - (character in ")]}") for character in inner)
    return inner.strip() if min(depths, default=0) >= 0 else ""


def _bracketed(text: str) -> Answer:
    if inner := _inside(text, "{", "}"):
        return parse(inner)
    inner = _inside(text, ("(", "["), (")", "]"))
    if len(parts := _split(inner, "[,;]")[::2]) > 1:
        return Ordered([parse(part) for part in parts], text[0] + text[-1])
    return text


def _listed(answer: Answer) -> list[Answer]:
    return answer.items if isinstance(answer, Unordered) and answer.kind == "list" else [answer]


def _sign_choices(text: str) -> list[str]:
    first, *pieces = _SIGN.split(text)
    names, rest = pieces[::2], pieces[1::2]
    linked = [tuple("+" if name == plus else "-" for name in names) for plus in ("pm", "mp")]
    choices = linked if "mp" in names else itertools.product("+-", repeat=len(rest))
    return [first + "".join(sign + part for sign, part in zip(signs, rest, strict=True)) for signs in choices]


def _matrix(factor: str, body: str) -> Ordered:
    """A single row or column is a vector, like a tuple."""
    factor = f"({'-1' if factor == '-' else factor})\\cdot" if factor else ""
    rows: list[list[Answer]] = [
        [f"{factor}({cell})" if factor else cell.strip() for cell in row.split("&")]
        for row in re.split(r"⏎|\\(?=[-\d])", body)  # some data sets have lost one backslash of the two
        if row.strip()
    ]
    if all(len(row) == 1 for row in rows):
        return Ordered([row[0] for row in rows], "()")
    if len(rows) == 1:
        return Ordered(rows[0], "row")
    return Ordered([Ordered(row, "row") for row in rows], "matrix")


def _relation(sides: list[str], signs: list[str]) -> Answer | None:
    name = spelling(sides[0])
    if signs == ["\\in"]:
        return Named(name, parse(sides[1]))
    if set(signs) <= {"=", "\\approx"}:
        is_name = not name or _NAME.fullmatch(name)
        if signs[-1] == "\\approx" and (len(signs) > 1 or not is_name):  # the exact form is the answer
            return _relation(sides[:-1], signs[:-1]) if len(signs) > 1 else parse(sides[0])
        relation = Relation(sides[0], "=", sides[-1])
        return (Named(name, parse(sides[-1]), relation) if name else parse(sides[-1])) if is_name else relation
    if signs == ["≠"]:
        return Named(name, _all_but(sides[1])) if _VARIABLE.fullmatch(name) else Relation(sides[0], "≠", sides[1])
    if set(signs) <= {">", "≥"}:
        sides, signs = sides[::-1], [_FLIPPED[sign] for sign in reversed(signs)]
    return _inequality(sides, signs) if set(signs) <= {"<", "≤"} else None


def _inequality(sides: list[str], signs: list[str]) -> Answer | None:
    relation = Relation(sides[0], signs[0], sides[1]) if len(signs) == 1 else None
    if relation and _VARIABLE.fullmatch(relation.left):
        sides, signs = ["-" + _INFINITY, *sides], ["<", *signs]
    elif relation and _VARIABLE.fullmatch(relation.right):
        sides, signs = [*sides, _INFINITY], [*signs, "<"]
    if len(signs) != 2:
        return relation
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return Named(spelling(sides[1]), Ordered([sides[0], sides[2]], brackets), relation)


def _all_but(point: str) -> Unordered:
    return Unordered([Ordered(["-" + _INFINITY, point], "()"), Ordered([point, _INFINITY], "()")], "union")


def _combine_intervals(items: list[Answer], either: bool) -> Answer | None:
    """`x < 1 or x > 5` is a union, and `x > 1 and x < 5` one interval."""
    named = [item for item in items if isinstance(item, Named)]
    spans = [item.value for item in named if isinstance(item.value, Ordered)]
    if len(spans) < len(items) or len({item.name for item in named}) > 1:
        return None
    if any(item.relation and item.relation.sign == "=" for item in named):
        return None
    for lower, upper in itertools.permutations(spans) if len(spans) == 2 and not either else ():
        if lower.items[-1] == _INFINITY and upper.items[0] == "-" + _INFINITY:
            span = Ordered([lower.items[0], upper.items[-1]], lower.brackets[0] + upper.brackets[-1])
            return Named(named[0].name, span)
    return Named(named[0].name, Unordered(list(spans), "union"))
