"""Telling a value from its unit, and converting between units."""

import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

from selfcast.tasks.grading.notation import WORD

Unit = dict[str, int]  # name -> exponent

# The symbol, its other names, and after `=` its size in the units above it. A `*` lets it take SI prefixes.
_DEFINITIONS = """
*m meter metre; *g gram; *s sec second; *A amp ampere; *K kelvin; *mol mole; *rad radian; ° deg degree;
celsius; fahrenheit; % percent pct; ¤ dollar usd; € euro; £; ¢ cent = 1/100 ¤; min minute = 60 s; h hr hour = 60 min;
day = 24 h; week = 7 day; yr year; month = 1/12 yr; in inch inche = 2.54 cm; ft foot feet = 12 in; yd yard = 3 ft;
mi mile = 5280 ft; angstrom = 0.1 nm; *L l liter litre = 1 dm^3; ml cc = 1 mL; gal gallon = 231 in^3;
lb pound = 453.59237 g; oz ounce = 1/16 lb; mph = 1 mi/h; kph = 1 km/h; *Hz hertz = 1 s^-1; *N newton = 1 kg m/s^2;
*J joule = 1 N m; *W watt = 1 J/s; *Pa pascal = 1 N/m^2; *bar = 100 kPa; atm = 101325 Pa; torr = 1/760 atm;
*cal calorie = 4.184 J; *eV = 1.602176634e-19 J; *erg = 1e-7 J; *C coulomb = 1 A s; *V volt = 1 J/C;
*Ω ohm = 1 V/A; *F farad = 1 C/V; *T tesla = 1 V s/m^2
"""
_PREFIXES = {"pico": -12, "nano": -9, "micro": -6, "milli": -3, "centi": -2, "deci": -1}
_PREFIXES |= {"kilo": 3, "Mega": 6, "Giga": 9}  # capitalized as their symbols are
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1e3, "k": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
# After a number, these change or qualify it, so they cannot be dropped as a unit can.
_NOT_A_UNIT = re.compile(
    r"\b(?:not?|n?or|if|unless|maybe|perhaps|possibly|probably|least|most|more|less|fewer|than|over|plus|minus|to"
    r"|wrong|incorrect|false|factorial|root|half|halves|thirds?|fourths?|fifths?|(?:ten|hundred|thousand)ths?)\b"
    r"|^(?:squared|cubed)$",
    re.IGNORECASE,
)
_SYMBOLS = {"\\mu": "μ", "\\Omega": "Ω", "\\cdot": " ", WORD: "", "{": "", "}": ""}
_TOKEN = re.compile(r"(/|\bper\b)|([^\W\d_]+|[°%¤€£¢])\s*(?:\^\s*(-?\d)|(squared|cubed))?")
_UNIT_TEXT = re.compile(r"(?:[^\W\d_]|[\s°%¤€£¢/().'-]|\^\s*-?\d)+")
_UNIT_START = re.compile(
    rf"(?:\\mu\s*|/\s*|\()?{WORD}|[°%¢€]|\\Omega\s*$|(?:(?<=[\d\s}}])|^)(?<!\\)(?P<bare>[a-zA-Z]+)"
)
_CURRENCY = re.compile(r"(-?)\s*([¤€£])(.+)")


@dataclass(frozen=True)
class Quantity:
    value: str
    unit: Unit


def read_unit(text: str) -> Unit | None:
    """None if the text is no unit."""
    text = re.sub(r"(?<=\\mu)\s+", "", text)
    for symbol, plain in _SYMBOLS.items():
        text = text.replace(symbol, plain)
    text = re.sub(r"(?:°|degrees?)\s*(?:C|[cC]elsius)\b", " celsius", text)
    text = re.sub(r"(?:°|degrees?)\s*(?:F|[fF]ahrenheit)\b", " fahrenheit", text).replace("per cent", "%").strip()
    if not _UNIT_TEXT.fullmatch(text) or _NOT_A_UNIT.search(text):
        return None
    unit: Counter[str] = Counter()
    sign, power = 1, 1
    for per, name, exponent, raised in _TOKEN.findall(text):
        if per:
            sign = -1
        elif name in ("square", "sq", "cubic", "cu"):
            power = 2 if name[0] == "s" else 3
        else:
            singular = name.lower().removesuffix("s") if len(name) > 2 and name not in _KNOWN else name
            unit[singular] += sign * power * int(exponent or {"squared": 2, "cubed": 3}.get(raised, 1))
            power = 1
    return dict(unit)


def read_quantity(text: str, letters_are_units: bool = False) -> Quantity:
    """A lone `m` after a number is a variable, unless `letters_are_units`."""
    unit: Unit = {}
    if money := _CURRENCY.fullmatch(text):
        text, unit = money[1] + money[3], {money[2]: 1}
    for start in _UNIT_START.finditer(text):
        value, rest = text[: start.start()].strip(), text[start.start() :]
        if start["bare"] and not _reads_as_unit(start["bare"], text[: start.start()], letters_are_units):
            continue
        if value and value[-1] not in "+-/^_(" and (found := read_unit(rest)) is not None:
            for word in found.keys() & _SCALES.keys():
                value = f"({value})\\cdot {_SCALES[word]:.0f}^{{{found.pop(word)}}}"
            return Quantity(value.removesuffix("\\cdot"), found or unit)
        if not start["bare"] and start[0] != "°":
            break
    return Quantity(text, unit)


def conversion(unit: Unit, target: Unit) -> Fraction | None:
    """What turns a value in `unit` into one in `target`; None if they conflict. A unit may be left out."""
    if is_known(unit) and is_known(target):
        (size, dimensions), (target_size, target_dimensions) = _measure(unit), _measure(target)
        return size / target_size if dimensions == target_dimensions else None
    words, target_words = (
        {repr((_KNOWN.get(name, name), power)) for name, power in side.items()} for side in (unit, target)
    )
    return Fraction(1) if words <= target_words or target_words <= words else None


def is_known(unit: Unit) -> bool:
    return bool(unit) and unit.keys() <= _KNOWN.keys()


def is_percent(unit: Unit) -> bool:
    return any(_KNOWN.get(name) is _KNOWN["%"] for name in unit)


def _reads_as_unit(word: str, before: str, letters_are_units: bool) -> bool:
    if not before.rstrip().endswith((*"0123456789})", "\\pi")):
        return False
    if word in _KNOWN:
        return len(word) > 1 or letters_are_units
    is_word = len(word) > 3 and re.search("[eiouy]|a[^b]", word) and not re.search("xy|yz", word)
    return before.endswith(" ") and bool(is_word or word in ("sq", "cu", "lbs", "hrs", "per", "men"))


def _measure(unit: Unit) -> tuple[Fraction, Unit]:
    size, dimensions = Fraction(1), Counter[str]()
    for name, power in unit.items():
        size *= _KNOWN[name][0] ** power
        dimensions.update({base: exponent * power for base, exponent in _KNOWN[name][1].items()})
    return size, {base: exponent for base, exponent in dimensions.items() if exponent}


def _define(definition: str) -> None:
    names, _, meaning = definition.partition("=")
    symbol, *words = names.replace("*", "").split()
    size, dimensions = Fraction(1), {symbol: 1}
    if meaning:
        factor, unit = meaning.split(maxsplit=1)
        size, dimensions = _measure(read_unit(unit) or {})
        size *= Fraction(factor)
    _KNOWN.update(dict.fromkeys([symbol, *words], (size, dimensions)))
    for prefix, power in _PREFIXES.items() if "*" in names else ():
        prefixed = [("μ" if prefix == "micro" else prefix[0]) + symbol, *(prefix.lower() + word for word in words)]
        _KNOWN.update(dict.fromkeys(prefixed, (size * Fraction(10) ** power, dimensions)))


_KNOWN: dict[str, tuple[Fraction, Unit]] = {}
for _definition in _DEFINITIONS.split(";"):
    _define(_definition)
