"""Asks git what a repository tracks and runs, and shows a repository without its credentials."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from .mounts import Mounts
from .paths import entries, follow, is_within, parents, stamp
from .scratch import Scratch

USERS_SETTINGS = "/.gitconfig"  # where the sandbox has a harmless copy of them

_T = TypeVar("_T")
_Settings = list[tuple[str, str]]

# What git needs to read a repository rightly. Other sections, such as `http`, may hold a token.
_HARMLESS = re.compile(r"(core|extensions|index|status|diff|filter|branch|remote|submodule|user)\.")
# A URL's user and password, those of a proxy that has no scheme, and a URL's query.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|^[^/\s:]+:[^/\s]*@|\?[\w-]+=\S*")
_NO_PATH = ("", "true", "false")
_MAX_INCLUDES = 100  # which ends a loop of them
# This git runs outside the sandbox, so no repository may make it start a program.
_RUN_NOTHING = (
    *("-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null"),
    *("-c", "protocol.allow=never", "-c", "core.splitIndex=false"),
)


@dataclass(frozen=True)
class Repository:
    """Where a repository's parts are.

    Attributes:
        folder: Git's folder for this work tree.
        common: The folder with the history, which differs for a linked work tree.
    """

    work_tree: str
    folder: str
    common: str

    @classmethod
    def at(cls, work_tree: str) -> "Repository | None":
        folder = follow(f"{work_tree}/.git")[0]
        if folder and os.path.isfile(folder):
            named = _first_line(folder).removeprefix("gitdir: ")
            folder = follow(os.path.join(work_tree, named))[0]
        if not (folder and os.path.isfile(f"{folder}/HEAD")):
            return None
        above = os.path.dirname(os.path.dirname(folder))
        is_linked = os.path.isfile(f"{folder}/commondir") and os.path.isfile(f"{above}/HEAD")
        return cls(work_tree, folder, above if is_linked else folder)

    def holds(self, path: str) -> bool:
        return is_within(path, self.work_tree)

    def is_busy(self) -> bool:
        return os.path.exists(f"{self.folder}/index.lock")

    def has_written(self, name: str, *, since: float) -> bool:
        """Whether git has written this file of its own since that time."""
        with suppress(OSError):
            return os.path.getctime(f"{self.folder}/{name}") >= since
        return False


class Git:
    """Owns git's answers, each until a file that it came from changes, and the stand-in files.

    One thread may use it at a time. Without git, nothing is tracked and no setting is shown.
    """

    def __init__(self, search_path: str, scratch: Scratch) -> None:
        self._program = shutil.which("git", path=search_path)
        self._scratch = scratch
        self._env = {"PATH": search_path, "GIT_NO_LAZY_FETCH": "1"} | {
            name: os.environ[name]
            for name in ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")
            if name in os.environ
        }
        self._answers: dict[str, tuple[object, Any]] = {}
        config_home = os.getenv("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        self._users_settings = [
            ("core.excludesfile", f"{config_home}/git/ignore"),
            *self._list_settings("--git-dir=/dev/null", "config"),
        ]

    def show_users_settings(self, mounts: Mounts) -> None:
        """Without them, `git status` would list what the user ignores, or every line ending."""
        ignored = os.path.expanduser(dict(self._users_settings)["core.excludesfile"])
        settings = [*_harmless(self._users_settings), ("safe.directory", "*")]
        if os.path.isabs(ignored) and os.path.isfile(ignored):
            mounts.reveal(ignored)
            settings.append(("core.excludesfile", ignored))
        mounts.stand_in(USERS_SETTINGS, self._write(settings))

    def tracked(self, repositories: Sequence[Repository]) -> frozenset[str]:
        """The tracked paths that have a hidden name in them, and the folders above those."""

        def ask(repository: Repository) -> frozenset[str]:
            names = [name for name in self._files(repository) if "/." in f"/{name}"]
            return _with_parents(repository, names)

        answers = [
            self._remember(f"tracked in {each}", [f"{each.folder}/index"], partial(ask, each))
            for each in repositories
        ]
        return frozenset().union(*answers)

    def reports_untracked(
        self, repositories: Sequence[Repository], folders: Sequence[str]
    ) -> frozenset[str]:
        """Those of these untracked folders that have a file that git does not ignore."""

        def ask(repository: Repository, held: list[str]) -> frozenset[str]:
            command = ("--literal-pathspecs", "ls-files", "-z", "--others", "--exclude-standard")
            names = self._run(*_place(repository), *command, "--", *held)
            return _with_parents(repository, names).intersection(held)

        reported: frozenset[str] = frozenset()
        for each in repositories:
            if held := list(filter(each.holds, folders)):
                above = {folder for path in held for folder in parents(path) if each.holds(folder)}
                rules = [f"{folder}/.gitignore" for folder in sorted(above)]
                files = [*held, *rules, f"{each.common}/info/exclude"]
                reported |= self._remember(f"untracked in {each}", files, partial(ask, each, held))
        return reported

    def runs(self, repository: Repository) -> list[str]:
        """The paths from which git takes hooks and more settings. They need not exist."""
        hooks = [f"{repository.common}/hooks"]
        # Git is asked file by file, since a condition on an include may come true later.
        files = [f"{repository.common}/config", f"{repository.folder}/config.worktree"]
        sources = [(os.path.expanduser("~"), self._users_settings)]
        sources += [(os.path.dirname(file), self._settings_in(file)) for file in files]
        for folder, settings in sources:
            for key, value in settings:
                path = os.path.expanduser(value)
                if key in ("core.hookspath", "core.fsmonitor") and path not in _NO_PATH:
                    hooks.append(os.path.join(repository.work_tree, path))
                elif re.fullmatch(r"include(if\..*)?\.path", key) and len(files) < _MAX_INCLUDES:
                    file = os.path.join(folder, path)
                    files.append(file)
                    sources.append((os.path.dirname(file), self._settings_in(file)))
        linked = [entry.path for folder in hooks for entry in entries(folder) if entry.is_symlink()]
        return hooks + files + linked

    def owns(self, repository: Repository) -> bool:
        """Whether git's folder names this work tree. A `.git` file can point at any repository."""
        folder = repository.folder
        if folder == f"{repository.work_tree}/.git":
            return True
        if folder != repository.common:
            named = os.path.dirname(_first_line(f"{folder}/gitdir"))
        else:
            named = dict(self._settings_in(f"{folder}/config")).get("core.worktree", "")
        return follow(os.path.join(folder, named))[0] == repository.work_tree

    def hide_credentials(self, mounts: Mounts, folder: str) -> None:
        """Put a harmless copy in place of each file of settings in one of git's folders."""
        for config in _config_files(folder):
            if mounts.shows(config):
                mounts.stand_in(config, self._write(_harmless(self._settings_in(config))))

    def narrow(self, mounts: Mounts, repository: Repository, root: str) -> None:
        """Keep git from taking the files outside `root`, which it cannot see, for deleted."""
        index = f"{repository.folder}/index"
        for folder in parents(root):
            for name in (".gitignore", ".gitattributes"):
                path = f"{folder}/{name}"
                if is_within(folder, repository.work_tree) and follow(path)[0] == path:
                    mounts.show(path)
        if not (os.path.isfile(index) and mounts.shows(index)):
            return
        copy = f"{self._scratch.path()}/index"

        def write() -> None:
            inside = root.removeprefix(f"{repository.work_tree}/") + "/"
            outside = [name for name in self._files(repository) if not name.startswith(inside)]
            draft = shutil.copy2(index, f"{copy}.new")
            command = ("update-index", "--skip-worktree", "-z", "--stdin")
            self._run(*_place(repository), *command, feed=outside, GIT_INDEX_FILE=draft)
            os.replace(draft, copy)

        if not os.path.exists(copy):
            self._answers.pop("narrowed", None)
        self._remember("narrowed", [index], write)
        mounts.stand_in(index, copy)

    def _remember(self, question: str, files: list[str], ask: Callable[[], _T]) -> _T:
        version = stamp(files)
        known = self._answers.get(question)
        if known is None or known[0] != version:
            known = self._answers[question] = (version, ask())
        answer: _T = known[1]
        return answer

    def _files(self, repository: Repository) -> list[str]:
        return self._run(*_place(repository), "ls-files", "-z")

    def _settings_in(self, file: str) -> _Settings:
        if not os.path.isfile(file):
            return []
        ask = partial(self._list_settings, "config", "--file", file)
        return self._remember(f"settings in {file}", [file], ask)

    def _list_settings(self, *command: str) -> _Settings:
        pairs = (each.partition("\n") for each in self._run(*command, "--list", "-z"))
        return [(key, value if has_value else "true") for key, has_value, value in pairs]

    def _run(self, *arguments: str, feed: list[str] | None = None, **env: str) -> list[str]:
        if not self._program:
            return []
        # Listing settings runs nothing, and would list these too.
        options = () if "--list" in arguments else _RUN_NOTHING
        done = subprocess.run(
            [self._program, *options, *arguments],
            input=os.fsencode("".join(f"{name}\0" for name in feed or ())),
            capture_output=True,
            cwd="/",
            env=self._env | env,
            timeout=60,
        )
        return os.fsdecode(done.stdout).split("\0")[:-1]

    def _write(self, settings: _Settings) -> str:
        lines = []
        for key, value in settings:
            section, _, rest = key.partition(".")
            subsection, _, name = rest.rpartition(".")
            header = f"{section} {_quoted(subsection)}" if subsection else section
            lines.append(f"[{header}]\n\t{name} = {_quoted(value)}\n")
        data = os.fsencode("".join(lines))
        return self._scratch.file(hashlib.sha256(data).hexdigest(), data)


def _place(repository: Repository) -> tuple[str, ...]:
    return ("-C", repository.work_tree, f"--git-dir={repository.folder}", "--work-tree=.")


def _with_parents(repository: Repository, names: list[str]) -> frozenset[str]:
    paths = [f"{repository.work_tree}/{name}" for name in names]
    return frozenset(each for path in paths for each in (path, *parents(path)))


def _harmless(settings: _Settings) -> _Settings:
    return [
        (_CREDENTIALS.sub("", key), _CREDENTIALS.sub("", value))
        for key, value in settings
        if _HARMLESS.match(key)
    ]


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _config_files(folder: str) -> Iterator[str]:
    """The files of settings in one of git's folders, with those of submodules and work trees."""
    is_git = os.path.isfile(f"{folder}/HEAD")  # or else a part of a submodule's name
    for entry in entries(folder):
        if entry.is_dir(follow_symlinks=False):
            if not is_git or entry.name in ("modules", "worktrees"):
                yield from _config_files(entry.path)
        elif entry.name in ("config", "config.worktree") and entry.is_file(follow_symlinks=False):
            yield entry.path


def _first_line(path: str) -> str:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.fsdecode(file.readline(4096)).rstrip("\r\n").replace("\0", "")
    return ""
