"""The tools of a command that asks a trained model: those of its training, below those that the user gives."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

from selfcast.config.loading import validate
from selfcast.config.presets import Settings
from selfcast.config.tools import ToolsConfig
from selfcast.errors import SelfcastError
from selfcast.tools.built_in import BUILT_IN
from selfcast.tools.listing import Environments, Tools, tool_settings
from selfcast.tools.toolbox import Toolbox, open_toolbox


class GivenTools(NamedTuple):
    section: Settings
    tools: Tools | None
    environments: Environments | None

    @classmethod
    def of(cls, tools: Tools | Mapping[str, Any] | ToolsConfig | None, environments: Environments | None) -> Self:
        """`tools` is as for `train`, or the section of settings."""
        tools = tools.model_dump(exclude_unset=True) if isinstance(tools, ToolsConfig) else tools
        section, passed = (dict(tools), None) if isinstance(tools, Mapping) else ({}, tools)
        return cls(section | tool_settings(passed, environments).get("tools", {}), passed, environments)

    def over(self, trained: Mapping[str, Any], origin: str) -> ToolsConfig:
        """A model's folder may be anyone's, so the code that it names is not run."""
        own = [one.rpartition(":")[2] for one in trained.get("functions", ()) if one not in BUILT_IN]
        if own and "functions" not in self.section:
            raise SelfcastError(f"{origin} had the tool {own[0]}: give all tools again, with --tool or tools=")
        if trained.get("environment") and "environment" not in self.section:
            raise SelfcastError(
                f"{origin} had an environment: give it again, with --environment or environment_factory="
            )
        return validate(ToolsConfig, {**trained, **self.section})

    def opened(self, config: ToolsConfig) -> AbstractContextManager[Toolbox | None]:
        return open_toolbox(config, self.tools, self.environments)
