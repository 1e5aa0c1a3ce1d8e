"""Takes back what a turn has done to the files of a folder.

`undo` is the public face, and `history` keeps each turn's changes. `points` finds those changes,
from the listings of `scan`, and `restore` reverses them. `git` stores and merges the contents, in
the private folder that `cache` provides.

Git's own index is not used, since it knows no permissions, no empty folders and no files of nested
repositories. Git therefore never reads or writes a file of the root, except for `.gitignore`.
"""

from .git import UndoError
from .restore import Undone
from .undo import Undo

__all__ = ["Undo", "UndoError", "Undone"]
