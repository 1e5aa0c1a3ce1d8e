"""Tells what commands have planted in the root from what is the user's own."""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from . import cleanup, names
from .git import Git, Repository
from .paths import follow, is_within, link_target, parents
from .survey import Findings, Survey

# A path, and its target if it is a link. A link cannot be mounted on, so it can be replaced.
_Entry = tuple[str, str | None]
_CHECKOUT_SECONDS = 3
_CLOCK_LAG = 0.01  # by which a file's time may be behind the clock


@dataclass(frozen=True)
class Baseline:
    """The project as it was when no command was running, so that none of it is a command's work.

    Attributes:
        guarded: Paths that lead to what is run outside, such as a folder of git's hooks.
        entries: The hidden entries, and those on the way to the guarded paths.
    """

    repositories: list[Repository]
    guarded: list[str]
    entries: set[_Entry]
    closed: list[str]
    taken: float


class Watch:
    """Owns the baseline of one root, and knows the commands that run there.

    One thread may use it at a time.

    Args:
        given: The paths that the user has allowed, as they were spelt.
    """

    def __init__(
        self,
        root: str,
        *,
        home: str,
        allow_hidden: Collection[str],
        given: Sequence[str],
        survey: Survey,
        git: Git,
    ) -> None:
        self._root = root
        self._home = home
        self._allow_hidden = allow_hidden
        self._given = given
        self._survey = survey
        self._git = git
        self._running: dict[str, set[_Entry]] = {}  # each command, and the suspects at its start
        self.baseline = Baseline([], [], set(), [], 0)

    @property
    def is_idle(self) -> bool:
        return not self._running

    def look(self) -> Findings:
        """Search the project. If no command is running, all that is there is the user's."""
        began = time.time() - _CLOCK_LAG
        found = self._survey.search()
        if self.is_idle:
            self.baseline = self._take_baseline(found, began)
        return found

    def start(self, command: str, found: Findings) -> None:
        self._running[command] = self._suspects(found)

    def finish(self, command: str) -> dict[str, str | None]:
        """Set aside what has been planted. Gives each path's new one, or `None` if that failed."""
        del self._running[command]
        # An entry that a running command may have made stays until that command is done with it.
        suspects = self._suspects(self._search_opening_folders())
        due = suspects.intersection(*self._running.values())
        planted = {path for path, _ in due if self.is_inside(path) and not _is_harmless(path)}
        if planted:
            planted = set(filter(os.path.lexists, planted - self._checked_out(planted)))
        return {path: cleanup.set_aside(path, self._root) for path in sorted(planted, reverse=True)}

    def is_inside(self, path: str) -> bool:
        return path.startswith(f"{self._root}/")

    def is_settled(self, path: str) -> bool:
        """Whether no running command can swap `path` for a link while bubblewrap mounts it."""
        return (path, None) in self.baseline.entries

    def _take_baseline(self, found: Findings, began: float) -> Baseline:
        work_trees = {self._root, *self._work_trees_above()}
        for path in found.hidden:
            if path.endswith("/.git"):
                work_trees.add(os.path.dirname(path))
        repositories = [each for path in sorted(work_trees) if (each := Repository.at(path))]
        links = [path for path in found.hidden if link_target(path)]
        guarded = [*self._given, *(path for path in links if names.SET_ASIDE not in path)]
        if ".git" not in self._allow_hidden:
            guarded += [path for each in repositories for path in self._git.runs(each)]
        known = _hidden_entries(found).union(*map(self._way_to, guarded))
        return Baseline(repositories, guarded, known, found.closed, began)

    def _work_trees_above(self) -> list[str]:
        """The repository of which the root is a subfolder, unless it is one of the home folder."""
        for folder in (self._root, *parents(self._root)):
            if is_within(self._home, folder):
                break
            if os.path.lexists(f"{folder}/.git"):
                return [folder]
        return []

    def _way_to(self, path: str) -> list[_Entry]:
        """The links in the root that `path` passes, in order, and then what it leads to there."""
        real, links = follow(path)
        way = [*links.items(), (real or "", None)]
        return [entry for entry in way if self.is_inside(entry[0])]

    def _suspects(self, found: Findings) -> set[_Entry]:
        known = self.baseline.entries
        suspects = _hidden_entries(found) - known
        for path in self.baseline.guarded:
            # What lies behind a new link is harmless once that link is gone.
            changed = [each for each in self._way_to(path) if each not in known]
            suspects.update(changed[:1])
        return suspects

    def _checked_out(self, paths: set[str]) -> set[str]:
        """What the user's git has made meanwhile. No command can change git's own folders."""
        baseline = self.baseline
        commons = [each.common for each in baseline.repositories]
        added = [  # work trees and submodules
            each
            for path in paths
            if path.endswith("/.git")
            and (each := Repository.at(os.path.dirname(path)))
            and is_within(each.folder, *commons)
            and each.has_written("HEAD", since=baseline.taken)
            and self._git.owns(each)
        ]
        repositories = [*baseline.repositories, *added]
        # A checkout writes the files first, and the index last.
        deadline = time.monotonic() + _CHECKOUT_SECONDS
        while any(each.is_busy() for each in repositories) and time.monotonic() < deadline:
            time.sleep(0.02)
        used = [each for each in repositories if each.has_written("index", since=baseline.taken)]
        return {*self._git.tracked(used), *(f"{each.work_tree}/.git" for each in added)}

    def _search_opening_folders(self) -> Findings:
        """A command may have closed a folder to keep what it planted there from being found."""
        tried = set(self.baseline.closed)
        while True:
            found = self._survey.search()
            closed = {path for path in found.closed if is_within(path, self._root)} - tried
            if not closed:
                return found
            tried |= closed
            for path in closed:
                cleanup.reopen(path)


def _hidden_entries(found: Findings) -> set[_Entry]:
    """A bare repository counts as its HEAD, without which git does not know it."""
    paths = [*found.hidden, *(f"{folder}/HEAD" for folder in found.bare)]
    return {(path, link_target(path)) for path in paths}


def _is_harmless(path: str) -> bool:
    name = os.path.basename(path)
    is_data = name.startswith(".") and names.is_data_file(name) and not os.path.isdir(path)
    return bool(is_data or names.is_ours(name))
