"""Asks git what a repository tracks and runs, and shows a repository without its credentials."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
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


class Git:
    """Owns git's answers, each until the file that it came from changes, and the stand-in files.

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
        self._answers: dict[tuple[str, str], tuple[object, Any]] = {}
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

    def tracked(self, repository: Repository) -> frozenset[str]:
        """The tracked paths that have a hidden name in them, and the folders above those."""

        def ask() -> frozenset[str]:
            names = [name for name in self._files(repository) if "/." in f"/{name}"]
            paths = [f"{repository.work_tree}/{name}" for name in names]
            return frozenset(each for path in paths for each in (path, *parents(path)))

        return self._remember("tracked", f"{repository.folder}/index", ask)

    def runs(self, repository: Repository) -> list[str]:
        """The paths from which git takes hooks and more settings. They need not exist."""
        config = f"{repository.common}/config"
        settings = self._remember(
            f"settings of {repository.folder}",
            config,
            lambda: self._list_settings(f"--git-dir={repository.folder}", "config"),
        )
        hooks = [f"{repository.common}/hooks"]
        others = [config]
        for key, value in settings:
            if key in ("core.hookspath", "core.fsmonitor") and value not in ("", "true", "false"):
                hooks.append(os.path.join(repository.work_tree, os.path.expanduser(value)))
            elif re.fullmatch(r"include(if\..*)?\.path", key):
                others.append(os.path.join(repository.common, os.path.expanduser(value)))
        linked = [entry.path for folder in hooks for entry in entries(folder) if entry.is_symlink()]
        return hooks + others + linked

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
            self._answers.pop(("narrowed", index), None)
        self._remember("narrowed", index, write)
        mounts.stand_in(index, copy)

    def _remember(self, question: str, file: str, ask: Callable[[], _T]) -> _T:
        version = stamp([file])
        known = self._answers.get((question, file))
        if known is None or known[0] != version:
            known = self._answers[question, file] = (version, ask())
        answer: _T = known[1]
        return answer

    def _files(self, repository: Repository) -> list[str]:
        return self._run(*_place(repository), "ls-files", "-z")

    def _settings_in(self, file: str) -> _Settings:
        return self._remember("file", file, lambda: self._list_settings("config", "--file", file))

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
