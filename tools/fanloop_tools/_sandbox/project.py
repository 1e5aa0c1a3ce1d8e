"""Protects what is hidden in the root, and in the folders that commands may read."""

import errno
import os
import socket
import sys
import sysconfig
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from .._files.root import Root
from . import cleanup, names
from .git import Git
from .mounts import Mounts
from .paths import entries, follow, is_within, link_target
from .scratch import Scratch
from .settings import Sandbox
from .survey import Findings, Survey
from .system import System
from .watch import Watch

_FLEETING_SECONDS = 2


class _Given(NamedTuple):
    """A path that the user has allowed."""

    spelt: str
    real: str
    is_writable: bool


class Project:
    """Owns the protection of one root. Every method blocks, and any thread may call it.

    Attributes:
        writable: The root, and the other paths that commands may change.
        search_path: Where programs that run outside are looked for. No command can add one there.
    """

    def __init__(self, root: Root, home: str, given: Sequence[_Given]) -> None:
        self.root = str(root.path)
        self.home = home
        self.writable = [self.root, *(each.real for each in given if each.is_writable)]
        self.system = System(home, self.writable)
        folders = self.system.trusted_folders(os.getenv("PATH", os.defpath))
        self.search_path = os.pathsep.join(folders)
        self._may_commit = ".git" in root.allow_hidden
        self._given = [(each, follow(each.spelt)[1]) for each in given]
        # Each start of Python runs the .pth files in purelib.
        own_code = [*map(str, root.own_code), sysconfig.get_path("purelib"), sys.prefix]
        self._own_code = set(map(os.path.realpath, own_code)) - {self.root}
        # Outside the root, a folder to write is open: package caches are full of hidden files.
        open_paths = [path for path in self.writable if not is_within(path, self.root)]
        self._searched = [self.root, *(each.real for each in given if each.real not in open_paths)]
        self._scratch = Scratch()
        self._git = Git(self.search_path, self._scratch)
        self._watch = Watch(
            self.root,
            home=home,
            allow_hidden=root.allow_hidden,
            given=[each.spelt for each in given],
            survey=Survey(self._searched, open_paths, root.allow_hidden, home),
            git=self._git,
        )
        self._lock = threading.Lock()
        self._masked_files: set[str] = set()

    @staticmethod
    def shared(folder: str | os.PathLike[str], settings: Sandbox) -> "Project":
        """One for all tools with this root and these paths, so that none vouches for another."""
        root = Root(folder, settings.allow_hidden)
        home = os.path.realpath(os.path.expanduser("~"))
        given = []
        for path in (*settings.read, *settings.write):
            spelt = os.path.join(root.path, os.path.expanduser(path))
            if not os.path.exists(spelt):
                raise FileNotFoundError(f"The sandbox cannot show {spelt}, which does not exist.")
            given.append(_Given(spelt, os.path.realpath(spelt), path in settings.write))
        if "/" in (str(root.path), *(each.real for each in given)):
            raise ValueError("A sandbox cannot be given all of /. Name the folders that it needs.")
        key = (os.getpid(), os.getenv("PATH"), home, root.path, root.allow_hidden, frozenset(given))
        project = Project(root, home, given)
        with _sharing:
            return _projects.setdefault(key, project)

    def enter(self, command: str, mounts: Mounts) -> None:
        """Add the project's mounts for a command that is about to start. `leave` must follow."""
        with self._lock:
            found = self._watch.look()
            self._git.show_users_settings(mounts)
            self._show_environments(mounts, found)
            mounts.show(self.root, writable=True)
            self._protect_what_runs(mounts, found)
            self._mask_secrets(mounts, found)
            self._show_given(mounts)
            for path in self._own_code:
                if self._watch.is_inside(path) or mounts.shows(path):
                    mounts.show(path)
            self._add_gits_stand_ins(mounts)
            self._watch.start(command, found)

    def leave(self, command: str) -> dict[str, str | None]:
        """Clear up after a command. Gives what `Watch.finish` has set aside."""
        with self._lock:
            for path in self._masked_files:
                cleanup.remove_mount_point(path)
            moved = self._watch.finish(command)
            if self._watch.is_idle:
                self._masked_files.clear()
            return moved

    def protects(self, file: str) -> bool:
        """Whether commands are kept from changing or making this visible, resolved path."""
        mounts = Mounts()
        mounts.show(self.root, writable=True)
        with self._lock:
            self._watch.look()
            guarded = map(os.path.realpath, self._watch.baseline.guarded)
        for path in filter(self._watch.is_inside, guarded):
            mounts.show(path)
        self._show_given(mounts)
        return not mounts.is_writable(file)

    def _show_given(self, mounts: Mounts) -> None:
        for given, links in self._given:
            # Once the user has removed the path, a command can put a link in its place.
            if follow(given.real)[0] == given.real:
                mounts.add_links(links)
                mounts.show(given.real, writable=given.is_writable)

    def _show_environments(self, mounts: Mounts, found: Findings) -> None:
        known = self._watch.baseline.entries
        hidden = [path for path in found.hidden if _is_environment(path)]
        for path in hidden:
            target = link_target(path)
            if target and path.endswith("/.venv") and (path, target) in known:
                self.system.show_environment(mounts, path)
        for path in (*hidden, *found.environments):
            self.system.show_python(mounts, path)

    def _protect_what_runs(self, mounts: Mounts, found: Findings) -> None:
        watch = self._watch
        for repository in watch.baseline.repositories:
            is_own = watch.is_inside(repository.work_tree) or repository.holds(self.root)
            if is_own and self._git.owns(repository) and not watch.is_inside(repository.common):
                mounts.show(repository.common, writable=self._may_commit)
                if not is_within(repository.work_tree, self.root):
                    mounts.reveal(f"{repository.work_tree}/.git", writable=self._may_commit)
        for folder in found.bare:
            if watch.is_settled(f"{folder}/HEAD"):
                mounts.show(folder)
        for path in watch.baseline.guarded:
            real = follow(path)[0]
            # What lies in a hidden folder is read-only already, and may have to stay masked.
            if real and watch.is_settled(real) and not is_within(real, *found.hidden):
                mounts.show(real)

    def _mask_secrets(self, mounts: Mounts, found: Findings) -> None:
        watch = self._watch
        tracked = self._git.tracked(watch.baseline.repositories)
        secrets = []
        for path in found.hidden:
            name = os.path.basename(path)
            is_needed = path in mounts and not watch.is_inside(path)  # as `~/.rustup` is
            if is_needed or link_target(path):
                continue
            is_readable = name == ".git" or names.is_readable(name) or _is_environment(path)
            if not (is_readable or path in tracked):
                secrets.append(path)
                continue
            if watch.is_settled(path):
                mounts.show(path)
            if not is_readable:
                secrets += self._untracked_in(path, tracked)
        # A socket in a folder outside the root is what the user has allowed that folder for.
        secrets += filter(_is_listening, filter(watch.is_inside, found.sockets))
        folders = [path for path in secrets if os.path.isdir(path)]
        reported = self._git.reports_untracked(watch.baseline.repositories, folders)
        for path in secrets:
            self._mask(mounts, path, is_reported=path in reported)
        for path in found.closed:
            mounts.blank(path, pinned=path in watch.baseline.closed)

    def _untracked_in(self, folder: str, tracked: frozenset[str]) -> list[str]:
        """A hidden folder may hold both kinds, as `.claude` has shared settings and local ones."""
        held = entries(folder)
        is_submodule = any(entry.name == ".git" for entry in held)
        if is_submodule or folder in self._searched:
            return []
        untracked = []
        for entry in held:
            if entry.is_symlink() or names.is_plain_file(entry.name):
                continue
            if entry.path not in tracked:
                untracked.append(entry.path)
            elif entry.is_dir():
                untracked += self._untracked_in(entry.path, tracked)
        return untracked

    def _mask(self, mounts: Mounts, path: str, *, is_reported: bool) -> None:
        pinned = self._watch.is_settled(path)
        empty = self._scratch.file("empty", b"")
        if os.path.isdir(path):
            # Git would not report an empty folder.
            mounts.blank(path, pinned=pinned, marker=empty if is_reported else "")
        elif not _is_going(path):
            mounts.stand_in(path, empty, pinned=pinned)
            if not cleanup.is_like_mount_point(path):
                self._masked_files.add(path)

    def _add_gits_stand_ins(self, mounts: Mounts) -> None:
        repositories = self._watch.baseline.repositories
        for folder in {each.common for each in repositories}:
            self._git.hide_credentials(mounts, folder)
        for repository in repositories:
            if repository.holds(self.root) and not mounts.shows(repository.work_tree):
                self._git.narrow(mounts, repository, self.root)


_projects: WeakValueDictionary[object, Project] = WeakValueDictionary()
_sharing = threading.Lock()


def _is_going(path: str) -> bool:
    """bubblewrap would make a file that has gone anew, read-only and in its program's way."""
    with suppress(OSError):
        is_young = os.path.getctime(path) > time.time() - _FLEETING_SECONDS
        return is_young and bool(names.is_fleeting(os.path.basename(path)))
    return True


def _is_listening(path: str) -> bool:
    """A socket that an earlier command left behind must stay removable. This sends nothing."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            return probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT)
        except OSError:  # the path is too long to ask
            return True


def _is_environment(path: str) -> bool:
    return os.path.isfile(f"{path}/pyvenv.cfg") or os.path.isdir(f"{path}/conda-meta")
