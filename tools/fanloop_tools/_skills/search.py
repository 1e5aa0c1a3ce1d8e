"""Finds the `SKILL.md` files, and decides which links may be followed to them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._common import cause_of, folders_to_top
from .._files import scan
from .._files.root import Root

_PROJECT_FOLDERS = (".agents/skills", ".claude/skills")
_FILE_NAME = "skill.md"  # in any case, as the disks of macOS and Windows match it
_MAX_DEPTH = 4
_MAX_FOLDERS = 2000


@dataclass(frozen=True)
class Refusal:
    """A path that gives no skill, and why."""

    path: Path
    reason: str


def find_skills(root: Path, extra_folders: list[Path]) -> list[Path | Refusal]:
    """Each skill's real `SKILL.md`, once, in order of precedence, among the paths that failed."""
    named = [each for folder in extra_folders for each in _Search(folder).run()]
    # A link in the project may lead to a skill that the user has named anyway.
    trusted = [Path(os.path.realpath(folder)) for folder in extra_folders]
    trusted += [each.parent for each in named if isinstance(each, Path)]
    folders = folders_to_top(root)
    project = _Project(root, top=folders[-1], trusted=trusted)
    own = [
        each
        for folder in folders
        for name in _PROJECT_FOLDERS
        if os.path.lexists(folder / name)
        for each in _Search(folder / name, project).run()
    ]
    return list(dict.fromkeys([*own, *named]))


@dataclass(frozen=True)
class _Project:
    """Where a project's links may lead. A skill's whole folder is opened to the model."""

    root: Path
    top: Path
    trusted: list[Path]

    def check(self, folder: Path) -> None:
        if any(folder.is_relative_to(each) for each in self.trusted):
            return
        if not folder.is_relative_to(self.top):
            raise ValueError("it leads out of the project, to a folder that was not named")
        if self.root.is_relative_to(folder):
            raise ValueError("it leads to the whole project, rather than to a skill's own folder")
        names = folder.relative_to(os.path.commonpath([folder, self.root])).parts
        if "skills" not in names and any(scan.is_hidden(name, ()) for name in names):
            raise ValueError("it leads to a hidden folder that is not for skills")


class _Search:
    """One bounded walk of a folder of skills, which may be grouped in further folders."""

    def __init__(self, start: Path, project: _Project | None = None) -> None:
        self._start = start
        self._project = project
        self._seen: set[Path] = set()

    def run(self) -> Iterator[Path | Refusal]:
        yield from self._visit(self._start, depth=0)
        if len(self._seen) > _MAX_FOLDERS:
            yield Refusal(self._start, f"only its first {_MAX_FOLDERS:,} folders were searched")

    def _visit(self, path: Path, *, depth: int) -> list[Path | Refusal]:
        try:
            folder = self._real_folder(path)
            if folder in self._seen or len(self._seen) > _MAX_FOLDERS:
                return []
            self._seen.add(folder)
            entries = scan.visible_entries(str(folder), ())
            name = next((each.name for each in entries if each.name.lower() == _FILE_NAME), None)
            own: list[Path | Refusal] = [self._real_file(folder / name)] if name else []
        except (OSError, ValueError) as error:
            return [Refusal(path, cause_of(error))]
        # A skill's folders are its own files, but a stray `SKILL.md` at the start must hide none.
        if own and depth > 0:
            return own
        below: list[Path | Refusal] = []
        for entry in entries if depth < _MAX_DEPTH else []:
            # A broken link is visited too, so that the skill that it stood for is named.
            if not os.path.isfile(entry) and entry.name not in scan.SKIPPED_FOLDERS:
                below += self._visit(folder / entry.name, depth=depth + 1)
        if own:
            return own + [each for each in below if isinstance(each, Path)]
        if depth == 1 and not below:
            return [Refusal(path, "it has no SKILL.md")]
        return below

    def _real_folder(self, path: Path) -> Path:
        folder = Path(os.path.realpath(path, strict=True))
        if self._project:
            self._project.check(folder)
        return folder

    def _real_file(self, path: Path) -> Path:
        """Some installers link a skill's files one by one. The skill is where its `SKILL.md` is."""
        file = Path(os.path.realpath(path, strict=True))
        if file.name.lower() == _FILE_NAME:
            return self._real_folder(file.parent) / file.name
        Root(path.parent, ()).resolve(path.name)
        return path
