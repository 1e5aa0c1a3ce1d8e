"""Protects what is hidden in the root: with mounts before a command, and by a check after it."""

import errno
import os
import socket
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from . import cleanup, names
from .git import Git, Repository
from .mounts import Mounts
from .paths import entries, follow, is_within, link_target, parents
from .scratch import Scratch
from .survey import Findings, Survey
from .system import System

# A path, and its target if it is a link. A link cannot be mounted on, so it can be replaced.
_Entry = tuple[str, str | None]


@dataclass(frozen=True)
class _Baseline:
    """The project as it was when no command was running, so that none of it is a command's work.

    Attributes:
        guarded: Paths that lead to what is run outside, such as a folder of git's hooks.
        entries: The hidden entries, and those on the way to the guarded paths.
    """

    repositories: list[Repository]
    tracked: frozenset[str]
    guarded: list[str]
    entries: set[_Entry]
    closed: list[str]


class Project:
    """Owns the baseline against which the commands in one root are judged. Any thread may use it.

    Args:
        given: The paths that the user has allowed, as they were spelt.
        own_code: What this process runs, which no command may change.
    """

    def __init__(
        self,
        root: str,
        *,
        home: str,
        allow_hidden: Collection[str],
        given: Sequence[str],
        own_code: Sequence[str],
        system: System,
        search_path: str,
    ) -> None:
        self._root = root
        self._home = home
        self._allow_hidden = allow_hidden
        self._given = given
        self._own_code = own_code
        self._system = system
        self._scratch = Scratch()
        self._git = Git(search_path, self._scratch)
        self._given_inside = list(filter(self._is_inside, map(os.path.realpath, given)))
        self._survey = Survey([root, *self._given_inside], allow_hidden, home)
        self._lock = threading.Lock()
        self._running = 0
        self._masked_files: set[str] = set()
        self._baseline = _Baseline([], frozenset(), [], set(), [])

    def enter(self, mounts: Mounts, given: Mounts) -> None:
        """Add the root's mounts for a command that is about to start. `leave` must follow."""
        with self._lock:
            found = self._survey.search()
            if not self._running:
                self._baseline = self._take_baseline(found)
            self._git.show_users_settings(mounts)
            self._show_environments(mounts, found)
            mounts.show(self._root, writable=True)
            self._protect_what_runs(mounts, found)
            self._mask_secrets(mounts, found)
            mounts.update(given)
            for path in self._own_code:
                if self._is_inside(path) or mounts.shows(path):
                    mounts.show(path)
            self._add_gits_stand_ins(mounts)
            self._running += 1

    def leave(self) -> dict[str, str | None]:
        """Set aside what has been planted. Gives each path's new name, or `None` if that failed."""
        with self._lock:
            self._running -= 1
            for path in self._masked_files:
                cleanup.remove_mount_point(path)
            if not self._running:
                self._masked_files.clear()
            baseline = self._baseline
            found = self._search_opening_folders()
            new = _hidden_entries(found) - baseline.entries
            for path in baseline.guarded:
                # What lies behind a new link is harmless once that link is gone.
                changed = [each for each in self._way_to(path) if each not in baseline.entries]
                new.update(changed[:1])
            # No command can change the index, so the user has checked these out meanwhile.
            checked_out = self._tracked(baseline.repositories) - baseline.tracked if new else ()
            planted = [
                path for path, _ in new if path not in checked_out and not _is_harmless(path)
            ]
            return {path: cleanup.set_aside(path) for path in sorted(planted, reverse=True)}

    def _take_baseline(self, found: Findings) -> _Baseline:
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
        return _Baseline(repositories, self._tracked(repositories), guarded, known, found.closed)

    def _work_trees_above(self) -> list[str]:
        """The repository of which the root is a subfolder, unless it is one of the home folder."""
        for folder in (self._root, *parents(self._root)):
            if is_within(self._home, folder):
                break
            if os.path.lexists(f"{folder}/.git"):
                return [folder]
        return []

    def _tracked(self, repositories: list[Repository]) -> frozenset[str]:
        return frozenset().union(*map(self._git.tracked, repositories))

    def _way_to(self, path: str) -> list[_Entry]:
        """The links in the root that `path` passes, in order, and then what it leads to there."""
        real, links = follow(path)
        way = [*links.items(), (real or "", None)]
        return [entry for entry in way if self._is_inside(entry[0])]

    def _is_inside(self, path: str) -> bool:
        return path.startswith(f"{self._root}/")

    def _is_settled(self, path: str) -> bool:
        """Whether no running command can swap `path` for a link while bubblewrap mounts it."""
        return (path, None) in self._baseline.entries

    def _show_environments(self, mounts: Mounts, found: Findings) -> None:
        hidden = [path for path in found.hidden if _is_environment(path)]
        for path in hidden:
            target = link_target(path)
            if target and path.endswith("/.venv") and (path, target) in self._baseline.entries:
                self._system.show_environment(mounts, path)
        for path in (*hidden, *found.environments):
            self._system.show_python(mounts, path)

    def _protect_what_runs(self, mounts: Mounts, found: Findings) -> None:
        for repository in self._baseline.repositories:
            if self._git.owns(repository) and not self._is_inside(repository.common):
                is_open = ".git" in self._allow_hidden
                mounts.show(repository.common, writable=is_open)
                if not is_within(repository.work_tree, self._root):
                    mounts.reveal(f"{repository.work_tree}/.git", writable=is_open)
        for folder in found.bare:
            if self._is_settled(f"{folder}/HEAD"):
                mounts.show(folder)
        for path in self._baseline.guarded:
            real = follow(path)[0]
            # What lies in a hidden folder is read-only already, and may have to stay masked.
            if real and self._is_settled(real) and not is_within(real, *found.hidden):
                mounts.show(real)

    def _mask_secrets(self, mounts: Mounts, found: Findings) -> None:
        tracked = self._tracked(self._baseline.repositories)
        for path in found.hidden:
            name = os.path.basename(path)
            is_settled = self._is_settled(path)
            if link_target(path):
                continue
            is_readable = name == ".git" or names.is_readable(name) or _is_environment(path)
            if not (is_readable or path in tracked):
                self._mask(mounts, path, pinned=is_settled)
                continue
            if is_settled:
                mounts.show(path)
            if not is_readable:
                self._mask_untracked(mounts, path, tracked)
        for path in found.closed:
            mounts.blank(path, pinned=path in self._baseline.closed)
        for path in filter(_is_listening, found.sockets):
            self._mask(mounts, path, pinned=False)

    def _mask_untracked(self, mounts: Mounts, folder: str, tracked: frozenset[str]) -> None:
        """A hidden folder may hold both, as `.claude` has shared settings and local ones."""
        held = entries(folder)
        is_submodule = any(entry.name == ".git" for entry in held)
        if is_submodule or folder in self._given_inside:
            return
        for entry in held:
            if entry.is_symlink() or names.is_plain_file(entry.name):
                continue
            if entry.path not in tracked:
                self._mask(mounts, entry.path, pinned=False)
            elif entry.is_dir():
                self._mask_untracked(mounts, entry.path, tracked)

    def _mask(self, mounts: Mounts, path: str, *, pinned: bool) -> None:
        if os.path.isdir(path):
            mounts.blank(path, pinned=pinned)
        elif os.path.exists(path):
            mounts.stand_in(path, self._scratch.file("empty", b""), pinned=pinned)
            if not cleanup.is_like_mount_point(path):
                self._masked_files.add(path)

    def _add_gits_stand_ins(self, mounts: Mounts) -> None:
        repositories = self._baseline.repositories
        for folder in {each.common for each in repositories}:
            self._git.hide_credentials(mounts, folder)
        for repository in repositories:
            is_above = not is_within(repository.work_tree, self._root)
            if is_above and not mounts.shows(repository.work_tree):
                self._git.narrow(mounts, repository, self._root)

    def _search_opening_folders(self) -> Findings:
        """A command may have closed a folder to keep what it planted there from being found."""
        tried = set(self._baseline.closed)
        while True:
            found = self._survey.search()
            closed = set(found.closed) - tried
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


def _is_listening(path: str) -> bool:
    """A socket that an earlier command left behind must stay removable. This sends nothing."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            return probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT)
        except OSError:  # the path is too long to ask
            return True


def _is_environment(path: str) -> bool:
    return os.path.isfile(f"{path}/pyvenv.cfg") or os.path.isdir(f"{path}/conda-meta")
