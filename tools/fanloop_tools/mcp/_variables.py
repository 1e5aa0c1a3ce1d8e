"""The `${...}` references of a config file. Each gets its value or raises; none stays as text."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# A default may itself hold a reference, as in ${A:-${B}}.
_REFERENCE = re.compile(r"\$\{((?:\$\{[^}]*+\}|[^}])*+)\}")
_ENVIRONMENT_VARIABLE = re.compile(r"(?:env:)?(?P<name>\w+)(?::-(?P<default>.*))?", re.DOTALL)


@dataclass(frozen=True, repr=False)
class Variables:
    """What the references of one file stand for."""

    workspace: Path
    inputs: Mapping[str, str]

    def expand(self, text: str) -> str:
        """Fill in each reference, or raise `ValueError`. What is filled in is not read again."""
        return _REFERENCE.sub(lambda reference: self._value(reference[1]), text)

    def _value(self, reference: str) -> str:
        match reference:
            case "workspaceFolder" | "workspaceRoot" | "cwd":
                return str(self.workspace)
            case "workspaceFolderBasename":
                return self.workspace.name
            case "userHome":
                return str(Path.home())
            case "pathSeparator" | "/":
                return os.sep
        if reference.startswith("input:"):
            return self._input(reference.removeprefix("input:"))
        variable = _ENVIRONMENT_VARIABLE.fullmatch(reference)
        if variable is None:
            raise ValueError(f"${{{reference}}} has no value outside the program that wrote it.")
        return self._environment_variable(variable["name"], variable["default"])

    def _input(self, name: str) -> str:
        if name not in self.inputs:
            raise ValueError(
                f"${{input:{name}}} has no value. Give load_config inputs={{{name!r}: ...}}, "
                "or use ${env:NAME} in the file."
            )
        return self.inputs[name]

    def _environment_variable(self, name: str, default: str | None) -> str:
        environment = {"CLAUDE_PROJECT_DIR": str(self.workspace), **os.environ}
        if default is not None:
            return environment.get(name) or self.expand(default)
        if name not in environment:
            raise ValueError(f"the environment variable {name} is not set.")
        return environment[name]
