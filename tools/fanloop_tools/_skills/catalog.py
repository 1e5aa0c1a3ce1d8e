"""Decides which skills the model is offered, and describes them to it."""

import filecmp
import json
import os
from collections.abc import Iterable, Sequence
from logging import INFO, WARNING
from pathlib import Path

from fanloop import Tool
from fanloop.lowlevel import log

from .._common import cause_of, existing_folder
from .front_matter import read_front_matter
from .search import Refusal, find_skills
from .tool import SkillReader

_MAX_CATALOG_CHARS = 64_000

_OPENING = (
    "# Skills\n\n"
    "A skill holds instructions and files for one kind of task. When a task fits a description "
    "below, call read_skill with the skill's name before you begin, and follow what it says. Read "
    "it again if its text is no longer in the conversation. Each line below is one skill, as JSON."
    "\n"
)


class Skills:
    """The skills of a project, as text for the system prompt and a tool that reads them.

    They are looked for once, when this is made, which blocks. So `prompt` and `tools` never change,
    and one object can serve many conversations at once.

    Skills are found down to four levels, among 2,000 folders. Front matter that is not valid YAML
    is read field by field. A name may have 128 characters, and the folder's stands in for a missing
    one. A description is cut at 2,048. A skill is left out if its link leads to the whole project,
    into a hidden folder with no `skills` in its path, or out of the repository to a place that
    `extra_folders` does not reach. `read_skill` reads nothing hidden, and nothing outside the
    skill. Commands and variables in a skill's text stay text. A skill that is linked or copied to
    several places counts once, and one in UTF-16 is left out.

    Args:
        root: The project. Its skills are in `.agents/skills` and `.claude/skills`, here and in the
            folders above, up to the repository's top.
        extra_folders: Further folders of skills, such as `~/.agents/skills`. Of two skills with one
            name, the project's wins, and then that of the earlier folder.

    Attributes:
        prompt: Each skill's name and description, or `""` if there is no skill.
        tools: `read_skill`, or nothing if there is no skill.
        folders: Each skill's real folder, which a sandbox must show for the skill's scripts to run.
        left_out: The path of each skill that is not offered, and the reason.
    """

    def __init__(
        self, root: str | os.PathLike[str], *, extra_folders: Iterable[str | os.PathLike[str]] = ()
    ) -> None:
        if isinstance(extra_folders, str | os.PathLike):
            raise TypeError(f"extra_folders takes a list, as in [{extra_folders!r}].")
        extra = [Path(folder).expanduser().absolute() for folder in extra_folders]
        catalog = _Catalog()
        for found in find_skills(existing_folder(root), extra):
            if isinstance(found, Refusal):
                catalog.leave_out(found.path, found.reason)
                continue
            try:
                catalog.add(found)
            except (OSError, ValueError) as error:
                catalog.leave_out(found, cause_of(error))
        files = catalog.offered
        self.prompt: str = "\n".join([_OPENING, *catalog.lines]) if files else ""
        self.tools: Sequence[Tool] = (
            [Tool(SkillReader(files).read_skill, read_only=True)] if files else []
        )
        self.folders: list[Path] = [file.parent for file in files.values()]
        self.left_out: dict[str, str] = catalog.left_out


class _Catalog:
    """Owns the names that are taken and the room that is left, while skills are being added."""

    def __init__(self) -> None:
        self.offered: dict[str, Path] = {}
        self.lines: list[str] = []
        self.left_out: dict[str, str] = {}
        self._taken: dict[str, Path] = {}
        self._room = _MAX_CATALOG_CHARS

    def add(self, file: Path) -> None:
        """Raises `ValueError` or `OSError`, with the reason, for a skill that cannot be offered."""
        skill = read_front_matter(file)
        if first := self._taken.get(skill.name):
            # Installers copy one skill into the folders of several agents, and nothing is lost.
            if filecmp.cmp(first, file, shallow=False):
                return
            raise ValueError(f"its name {skill.name!r} is taken by {str(first)!r}")
        self._taken[skill.name] = file
        if not skill.is_for_model:
            self.leave_out(file, "it sets disable-model-invocation", level=INFO)
            return
        entry = {"name": skill.name, "description": skill.description}
        line = json.dumps(entry, ensure_ascii=False)
        if len(line) > self._room:
            raise ValueError(f"the list of skills is full, at {_MAX_CATALOG_CHARS:,} characters")
        self._room -= len(line)
        self.offered[skill.name] = file
        self.lines.append(line)

    def leave_out(self, path: Path, reason: str, *, level: int = WARNING) -> None:
        self.left_out[str(path)] = reason
        log(level, "skill_left_out", path=str(path), reason=reason)
