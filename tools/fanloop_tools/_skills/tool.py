"""The one tool through which the model reads skills."""

import difflib
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import Field

from fanloop import ToolError

from .._common import explained
from .._files import scan
from .._files.read import read_page
from .._files.root import Root

_PAGE_LINES = 2000
_PAGE_CHARS = 40_000  # with the list of files, less than `keep_long_results` would cut
_MAX_LISTED = 100


class SkillReader:
    """Owns the skills' folders, and reads nothing outside them. The docstring is for the model."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._skills = {name: (Root(file.parent, ()), file.name) for name, file in files.items()}

    def read_skill(
        self, name: str, path: str = "", start_line: Annotated[int, Field(ge=1)] = 1
    ) -> str:
        """Read a skill's instructions, or another of its files.

        Each line comes after its number and a tab, which are not part of the file.

        Args:
            name: The skill's name.
            path: A file to read or a folder to list, relative to the skill's folder. Leave it out
                to get the instructions.
        """
        if name not in self._skills:
            alike = difflib.get_close_matches(name[:200], self._skills, cutoff=0)
            raise ToolError(f"There is no skill {name[:200]!r}. The nearest names are {alike}.")
        root, main_file = self._skills[name]
        path = path or main_file
        with explained("read", path):
            file = root.resolve(path)
            if file.is_dir():
                return _listing(root, file)
            text = read_page(file, start_line, _PAGE_LINES, _PAGE_CHARS).text
        if path != main_file or start_line > 1:
            return text
        return (
            f"The skill's folder is {root.path}, and its relative "
            "paths start there. Read its files with this tool, and run its scripts by their full "
            f"paths. It holds:\n{_listing(root, root.path)}\n\n{text}"
        )


def _listing(root: Root, folder: Path) -> str:
    """All files below `folder`, or if those are too many, only the folder's own entries."""
    files = scan.walk(str(folder), "*", allow_hidden=(), unreadable=[])
    names = [scan.display_path(str(root.path), file) for file in islice(files, _MAX_LISTED + 1)]
    if len(names) <= _MAX_LISTED:
        return "\n".join(names) or "No files."
    entries = scan.visible_entries(str(folder), ())
    names = [scan.display_entry(str(root.path), entry) for entry in entries[:_MAX_LISTED]]
    if len(entries) > _MAX_LISTED:
        names.append(f"[And {len(entries) - _MAX_LISTED:,} more.]")
    return "\n".join(names)
