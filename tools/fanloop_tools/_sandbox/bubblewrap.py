"""Turns a command into one that bubblewrap confines."""

import json
import os
import secrets
import select
import shutil
import signal
import stat
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from logging import WARNING
from pathlib import Path

from fanloop.lowlevel import log

from .._kept import kept_folder
from .git import USERS_SETTINGS
from .paths import is_within
from .project import Project
from .scratch import Scratch
from .settings import Sandbox
from .system import can_be_replaced

_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--cap-drop", "ALL"),
    *("--new-session", "--die-with-parent", "--dev", "/dev"),
    # Root needs no capability to change the kernel's settings in /proc/sys.
    *("--proc", "/proc", "--remount-ro", "/proc"),
)
_VARIABLES = (
    *("--setenv", "TMPDIR", "/tmp", "--setenv", "GIT_CONFIG_SYSTEM", USERS_SETTINGS),
    # The root is a mount, at which git would stop looking for the repository above it.
    *("--setenv", "GIT_DISCOVERY_ACROSS_FILESYSTEM", "1"),
)
# Linux takes the thread that started a process for its parent, and trio's threads soon end. So
# bubblewrap's parent is this script, which dies when its input closes, as with this process.
_LIFELINE = """
exec 9<&0 </dev/null
{ read -r _ <&9; kill -9 0; } &
"$@" 9<&- 3>"$0"
code=$?
{ kill -9 $!; wait; } 2>/dev/null
exit $code
"""
_MAX_ARGUMENTS = 9000  # bubblewrap's limit
_MAX_NAMED = 20
_INSTALL = (
    "The sandbox needs bubblewrap. Install it, as with `apt install bubblewrap` or "
    "`dnf install bubblewrap`."
)
_ALLOW_NAMESPACES = (
    "It needs user namespaces. On Ubuntu 24.04 and later, load the AppArmor profile "
    "bwrap-userns-restrict from the package apparmor-profiles. Elsewhere, check the sysctl "
    "settings user.max_user_namespaces and kernel.unprivileged_userns_clone. A container must be "
    "allowed to make namespaces and to mount /proc."
)
_OTHER_WAY = "Or give `sandbox` a function that wraps the command, as for Docker."


@dataclass(frozen=True)
class Confined:
    """One command, ready to start. Its input must be a pipe that stays open while it runs.

    Attributes:
        report: The file in which bubblewrap names the sandbox's first process.
    """

    argv: list[str]
    report: str


class Bubblewrap:
    """Owns the sandbox of one tool. Every method blocks, and any thread may call it.

    Raises:
        RuntimeError: No sandbox can be made on this machine.
    """

    def __init__(self, folder: Path, settings: Sandbox, env: Mapping[str, str]) -> None:
        if sys.platform != "linux":
            raise RuntimeError(f"The sandbox needs Linux, where bubblewrap runs. {_OTHER_WAY}")
        self._project = project = Project.shared(folder, settings)
        self._root = project.root
        self._settings = settings
        _check_owner(self._root)
        is_apart = can_be_replaced(project.home) and not is_within(project.home, *project.writable)
        self._home = project.home if is_apart else None
        self._system = project.system.mounts(
            os.pathsep.join([env.get("PATH", os.defpath), os.path.dirname(sys.executable)])
        )
        self._start = _working_bubblewrap(project.search_path, network=settings.network)

    def describe(self) -> str:
        """What the model should know, so that it does not fight the sandbox."""
        settings = self._settings
        sentences = [
            "Commands run in a sandbox, whose limits you cannot lift.",
            "You can write in the starting folder, and in /tmp, which is private and lasts between "
            "commands.",
            "The user's home folder and other projects are out of sight.",
            "The network is open." if settings.network else "There is no network.",
            "Hidden files and folders, other than caches and .gitignore, are read-only, and "
            "their content is hidden unless git tracks it. A folder that holds one cannot be moved "
            "or removed, and new ones are set aside.",
        ]
        if ".git" not in settings.allow_hidden:
            sentences.append("Git can show status, diffs and history, but not stage or commit.")
        if settings.write or settings.allow_hidden:
            paths = _listed([*settings.write, *settings.allow_hidden])
            sentences.append(f"You can also read and write: {paths}.")
        if settings.read:
            sentences.append(f"You can also read: {_listed(settings.read)}.")
        return " ".join(sentences)

    def confine(self, argv: Sequence[str], scratch: Scratch) -> Confined:
        """Prepare a command, with its private folders in `scratch`. `release` must follow."""
        mounts = self._system.copy()
        mounts.private("/tmp", scratch.folder("tmp"))
        if self._home:
            mounts.private(self._home, scratch.folder("home"))
        report = f"{scratch.path()}/{secrets.token_hex(8)}.json"
        self._project.enter(report, mounts)
        try:
            mounts.close(os.path.dirname(self._root))
            if kept := kept_folder():
                mounts.show(str(kept))
            arguments = [
                *self._start,
                *mounts.arguments(),
                *("--remount-ro", "/", "--chdir", self._root, "--info-fd", "3"),
                *("--setenv", "HOME", self._home or "/tmp", *_VARIABLES, "--", *argv),
            ]
            if len(arguments) > _MAX_ARGUMENTS:
                raise ValueError(
                    "the folder has more hidden files than the sandbox can protect. The user can "
                    "choose a smaller folder, or name the harmless ones in allow_hidden"
                )
        except BaseException:
            self._project.leave(report)
            raise
        return Confined(["/bin/sh", "-c", _LIFELINE, report, *arguments], report)

    def release(self, confined: Confined) -> str:
        """Clear up after a command that has ended or been killed. Gives a note for the model."""
        try:
            _end_processes(confined.report)
        finally:
            moved = self._project.leave(confined.report)
        if not moved:
            return ""
        log(WARNING, "sandbox_set_aside", moved=moved)
        outcomes = [
            f"{self._quoted(path)} " + (f"is now {self._quoted(new)}" if new else "could not move")
            for path, new in moved.items()
        ]
        return (
            "[New hidden entries, hooks and repositories could run outside the sandbox, so they "
            f"are set aside: {_listed(outcomes)}. Tell the user, who can move them back.]"
        )

    def _quoted(self, path: str) -> str:
        return json.dumps(os.path.relpath(path, self._root))


def _listed(items: Sequence[str | os.PathLike[str]]) -> str:
    """Sorted, since the order of a set differs between processes, and would cost the cache."""
    texts = sorted(os.fspath(each) for each in items)
    more = f" and {len(texts) - _MAX_NAMED} more" if len(texts) > _MAX_NAMED else ""
    return ", ".join(texts[:_MAX_NAMED]) + more


def _check_owner(root: str) -> None:
    status = os.stat(root)
    is_open = status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and status.st_gid == os.getegid()
    )
    if os.geteuid() == 0 and status.st_uid != 0 and not is_open:
        raise PermissionError(
            f"In a sandbox root has no privileges, so it could not write in {root}, which belongs "
            "to another user. Run the program as its owner."
        )


def _working_bubblewrap(search_path: str, *, network: bool) -> list[str]:
    """The start of every command line, once it has been seen to work."""
    program = shutil.which("bwrap", path=search_path)
    if not program:
        raise RuntimeError(f"{_INSTALL} {_OTHER_WAY}")
    start = [program, *_ISOLATION, *(["--share-net"] if network else [])]
    # In a user namespace of its own, a command could list the folder of kept output. Only from
    # version 0.8 on, and unless it is setuid, can bubblewrap forbid that.
    for options in ([*start, "--disable-userns"], start):
        trial = [program, "--ro-bind", "/", "/", *options[1:], "/bin/sh", "-c", ":"]
        done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, env={})
        if done.returncode == 0:
            return options
    cause = done.stderr.decode(errors="replace").strip()
    raise RuntimeError(
        f"bubblewrap cannot make a sandbox here ({cause}). {_ALLOW_NAMESPACES} {_OTHER_WAY}"
    )


def _end_processes(report: str) -> None:
    """bubblewrap exits a moment before the sandbox's processes, which could still plant a file.

    The first of them ends only when all the others have.
    """
    with suppress(OSError, ValueError):  # it never started, or has ended
        text = Path(report).read_text()
        os.unlink(report)
        first = os.pidfd_open(json.loads(text)["child-pid"])
        try:
            signal.pidfd_send_signal(first, signal.SIGKILL)
            ended = select.poll()
            ended.register(first, select.POLLIN)
            ended.poll(5000)
        finally:
            os.close(first)
