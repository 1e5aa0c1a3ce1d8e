"""Chooses what a command sees of the machine: its programs and libraries, and no one's data."""

import os
import re
from collections.abc import Sequence
from glob import escape, glob

from .mounts import Mounts
from .paths import entries, follow, is_within

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/gnu/store")
_DATA_IN_SYSTEM = ("/usr/src", "/usr/local/src", "/usr/local/etc")
# Root owns the secrets in /etc, and needs no capability to read them. So /etc is not shown whole.
_SETTINGS = """
    alternatives ca-certificates crypto-policies fonts group hosts java* ld.so.cache ld-musl-*
    localtime mime.types nsswitch.conf os-release passwd php pki/ca-trust pki/tls/cert.pem
    pki/tls/certs protocols resolv.conf services ssl/cert.pem ssl/certs ssl/openssl.cnf
"""
# What a program needs of the folder above its own. The rest may hold a token, as ~/.cargo does.
_PARTS_OF_INSTALLATION = """
    bin lib lib64 libexec include pyvenv.cfg versions version plugins installs registry pkg
    Cellar ../.rustup
"""


class System:
    """Knows which folders of programs may be shown. It never changes.

    Args:
        home: The real home folder.
        writable: What commands can change. A link there is no reason to show anything.
    """

    def __init__(self, home: str, writable: Sequence[str]) -> None:
        self._home = home
        self._writable = writable

    def mounts(self, search_path: str) -> Mounts:
        """The system's folders, and the programs on this PATH."""
        mounts = Mounts()
        settings = [path for name in _SETTINGS.split() for path in glob(f"/etc/{name}")]
        for path in (*_SYSTEM, *settings):
            mounts.reveal(path)
        for path in _DATA_IN_SYSTEM:
            if follow(path)[0] == path and entries(path):
                mounts.blank(path)
        for folder in self.trusted_folders(search_path):
            self._show_programs(mounts, folder)
        return mounts

    def trusted_folders(self, search_path: str) -> list[str]:
        """The folders of a PATH in which no command can put a program."""
        folders = [each for each in search_path.split(os.pathsep) if os.path.isabs(each)]
        return [each for each in folders if self._trusted_target(each)]

    def show_python(self, mounts: Mounts, environment: str) -> None:
        """Show the Python of a virtual environment in the root, wherever that is installed.

        A command may have made the environment, so it must lead to a real installation.
        """
        real, links = follow(f"{environment}/bin/python")
        if not real or is_within(real, *self._writable):
            return
        program = re.fullmatch(r"(.*)/bin/(python|pypy)[^/]*", real)
        if program and glob(f"{escape(program[1])}/lib*/py*/os.py"):
            mounts.add_links(links)
            self._show_installation(mounts, os.path.dirname(real))

    def show_environment(self, mounts: Mounts, environment: str) -> None:
        """Show a virtual environment that lies outside the root."""
        real, links = follow(environment)
        if real and os.path.isfile(f"{real}/pyvenv.cfg"):
            mounts.add_links(links)
            self._show_installation(mounts, f"{real}/bin")

    def _show_programs(self, mounts: Mounts, folder: str) -> None:
        real, links = follow(folder)
        mounts.add_links(links)
        if not real or self._is_system(real):
            return
        self._show_installation(mounts, real)
        # As pipx, uv and a virtual environment link to programs that are installed elsewhere.
        for entry in entries(real):
            target = self._trusted_target(entry.path) if entry.is_symlink() else None
            if target and os.path.isfile(target) and os.access(target, os.X_OK):
                mounts.reveal(entry.path)
                if os.path.basename(os.path.dirname(target)) == "bin":
                    self._show_installation(mounts, os.path.dirname(target))
                    self.show_python(mounts, os.path.dirname(os.path.dirname(target)))

    def _show_installation(self, mounts: Mounts, programs: str) -> None:
        if self._is_system(programs):
            return
        paths = [programs]
        prefix, name = os.path.split(programs)
        if name in ("bin", "shims") and prefix != self._home:
            paths += [f"{prefix}/{part}" for part in _PARTS_OF_INSTALLATION.split()]
            if os.path.basename(prefix) != ".local":  # whose share/ has every program's data
                paths.append(f"{prefix}/share")
        for path in paths:
            real = self._trusted_target(path)
            if real and not is_within(self._home, real) and not is_within("/tmp", real):
                mounts.reveal(path)

    def _is_system(self, real: str) -> bool:
        return is_within(real, *_SYSTEM) and not is_within(real, self._home, *_DATA_IN_SYSTEM)

    def _trusted_target(self, path: str) -> str | None:
        real, links = follow(path)
        if real and not any(is_within(each, *self._writable) for each in (real, *links)):
            return real
        return None


def can_be_replaced(home: str) -> bool:
    """A service's account may have `/` or `/usr/sbin` for a home, which commands need."""
    return not any(is_within(each, home) for each in (*_SYSTEM, "/usr/bin", "/usr/sbin", "/tmp"))
