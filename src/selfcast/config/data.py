"""How problems are read, and how they are put to the model."""

from typing import Annotated, Literal

from pydantic import AfterValidator, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from selfcast.config.section import Section


def _has_problem(template: str) -> str:
    if "{problem}" not in template:
        raise ValueError("must contain {problem}")
    return template


Template = Annotated[str, AfterValidator(_has_problem)]


class DatasetConfig(Section):
    problem_column: str | None = None
    """The column that holds the problem; dots reach inside one. Unset: found by its name."""
    answer_column: str | None = None
    """The column that holds the answer. Unset: found by its name."""
    subset: str | None = None
    """A hub data set's configuration."""
    split: str | None = None
    """The split of a hub data set, a folder or a `split` column to train on; `all` reads every row. Unset: `train`."""
    eval_split: str | None = None
    """The split to evaluate on; in training, of `eval.data` or else of `data`. Unset: `test`, or else `validation`."""
    answer_is: Literal["text", "from-0", "from-1"] | None = None
    """What a multiple-choice answer that is no label is: an option's text, or its number. Unset: what fits the rows."""
    decimal_comma: bool | None = None
    """Whether the answer `2,5` means 2.5. Unset: no, but a table with semicolons has to say."""
    weights: list[PositiveFloat] | None = None
    """How often each set in `data` is drawn from, relative to the others. Unset: in proportion to their sizes."""
    seed: NonNegativeInt = 0
    """Generates `arithmetic` and picks the held-out problems, so that runs with different seeds share them."""


class PromptConfig(Section):
    solution: Template | None = None
    """The solution prompt. Unset: the problem, then the answer format that the grader needs, if any."""
    forecast: Template | None = None
    """The forecast prompt; `{max_length}` stands for `max_new_tokens`. Unset: the built-in one."""
    system: str | None = None
    """A system message, for problems that bring none."""
    chat: bool | None = None
    """Whether to apply the chat template. Unset: yes, unless the model is a base model."""
    template_options: dict[str, JsonValue] = {}
    """Passed to the chat template, such as `{enable_thinking = false}`."""
    tools_column: bool = True
    """Describe the tools in a row's `tools` column to the model, unless the run has [tools](tools.md) of its own."""
    max_tokens: PositiveInt = 2048
    """Problems with a longer solution prompt are left out and reported, never cut."""
