"""Building a Config from a file and overrides, and writing one back."""

import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from selfcast.config.loss import without_replaced_defaults
from selfcast.config.presets import METHODS, Settings, merge, without
from selfcast.config.schema import Config
from selfcast.config.section import Section
from selfcast.errors import SelfcastError, explained

ConfigSource = Config | Mapping[str, Any] | str | Path

_RECIPES = Path(__file__).parent.parent / "recipes"
_LENGTHS = {"steps", "epochs"}
_LONGEST_QUOTED = 200  # A longer value, such as a list of rows, is left out of messages.


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """Resolve a Config, a dict, a TOML file or a recipe's name, with `overrides` on top."""
    if isinstance(source, Config):
        settings = source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        settings = dict(source)
    else:
        settings = _read(_find(Path(source), Path()))
    overrides = overrides or {}
    if "method" in settings and overrides.get("method", settings["method"]) != settings["method"]:
        # A resolved config spells out its own method's switches, which must not outlast the method.
        settings = without(settings, _switches(settings["method"]))
    return validate(Config, _overridden(settings, overrides))


def _overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    """A length in steps replaces one in epochs, and the other way round."""
    if any(overrides.get(name) is not None for name in _LENGTHS):
        settings = {name: value for name, value in settings.items() if name not in _LENGTHS}
    return merge(without_replaced_defaults(settings, overrides), overrides)


def _find(name: Path, folder: Path) -> Path:
    """A file in `folder`, or else the recipe of that name."""
    path = folder / name.expanduser()
    if name.suffix or (os.path.exists(path) and not path.is_dir()):  # noqa: PTH110 (it takes names that are too long)
        return path
    recipes = {str(file.relative_to(_RECIPES).with_suffix("")): file for file in sorted(_RECIPES.rglob("*.toml"))}
    if str(name) not in recipes:
        raise SelfcastError(f"{name} is neither a config file nor a recipe. The recipes are {', '.join(recipes)}")
    return recipes[str(name)]


def _read(path: Path, extended_by: tuple[Path, ...] = ()) -> Settings:
    """A file's settings, on top of those of the file that it `extends`."""
    if path.resolve() in extended_by:
        raise SelfcastError(f"the config {path} extends itself")
    with explained(f"cannot read the config {path}", OSError, ValueError):
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    if path.name == "config.toml" and path.with_name("run.json").exists():
        # A run's own config stands for the folder that it lies in, which may have been copied or moved.
        # It spells out every setting of its release, so one that it lacks has the only value that there was then.
        former = {"loss": {"advantage": "grpo"}, "prompt": {"tools_column": False}}
        settings = merge(former, settings, {"out": str(path.parent)})
    if "extends" not in settings:
        return settings
    base = _find(Path(str(settings.pop("extends"))), path.parent)
    return _overridden(_read(base, (*extended_by, path.resolve())), settings)


def _switches(method: str) -> Settings:
    """This method's value of each setting that any method sets."""
    resolved = validate(Config, {"model": "-", "data": "-", "method": method}).model_dump()
    sections = merge(*METHODS.values())
    return {section: {name: resolved[section][name] for name in names} for section, names in sections.items()}


def validate[AnySection: Section](kind: type[AnySection], settings: Mapping[str, Any]) -> AnySection:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise SelfcastError("; ".join(_describe(kind, details) for details in error.errors())) from None


def parse_assignments(assignments: Iterable[str]) -> Settings:
    """Read `section.key=value` items. A value is TOML, or else plain text."""
    layers = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise SelfcastError(f"--set needs section.key=value, not {assignment!r}")
        value: Any = {"true": True, "false": False}.get(text.lower(), text)
        with suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {text}")["value"]
        layers.append(nested({key.strip(): value}))
    return merge(*layers)


def nested(settings: Mapping[str, Any]) -> Settings:
    """The inverse of `flatten`."""
    layers = []
    for key, value in settings.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        layers.append(value)
    return merge(*layers)


def to_toml(config: Config) -> str:
    with explained("a setting cannot be written as TOML", TypeError):
        settings = config.model_dump(exclude_none=True, exclude={"steps"} if config.epochs else None)
        return tomli_w.dumps(settings, multiline_strings=True)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as (`section.key`, value) pairs."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _describe(kind: type[Section], error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{key} is not set: pass --{key} or put it in the config"
    if error["type"] == "extra_forbidden" and key in ("tokenizer", "processing_class"):
        return f"unknown setting {key}: from Python, give model as the pair (loaded_model, tokenizer)"
    if error["type"] == "extra_forbidden":
        known = [name for name, _ in flatten(kind.model_construct(model="", data="").model_dump(warnings=False))]
        same_name = [name for name in known if name.split(".")[-1] == error["loc"][-1]]
        close = same_name or get_close_matches(key, known, n=1)
        return f"unknown setting {key}" + (f" (did you mean {' or '.join(close)}?)" if close else "")
    message = "must be a section of settings" if error["type"] == "model_type" else error["msg"]
    message = message.removeprefix("Value error, ").removeprefix("Input ")
    is_quoted = not isinstance(error["input"], Mapping) and len(quoted := repr(error["input"])) <= _LONGEST_QUOTED
    subject = f"{key} = {quoted}" if is_quoted else key
    return f"{subject}: {message}" if key else message
