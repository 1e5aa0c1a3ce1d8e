"""A private git folder, which obeys no setting of the user's and nothing in the root."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

_TIMEOUT = 120
_BATCH_BYTES = 32 * 2**20
_ALWAYS_IGNORED = "node_modules/\n.venv/\nvenv/\n"
_SETTINGS = ("core.compression=1", "fastimport.unpackLimit=0", "pack.window=0")


class UndoError(Exception):
    """Undo cannot work here. The message says why."""


def blob_id(data: bytes) -> str:
    """The name that git gives to this content."""
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()


def find_git(root: Path) -> str:
    """The program. One inside the root is passed over, since the model may have written it."""
    for folder in os.get_exec_path():
        found = shutil.which("git", path=folder) if os.path.isabs(folder) else None
        if found and not any(
            Path(os.path.realpath(each)).is_relative_to(root) for each in (folder, found)
        ):
            return os.path.join(os.path.realpath(folder), "git")
    raise UndoError("Undo needs git. Install it, as with: sudo apt install git")


class Git:
    """Owns the contents that are stored in one git folder. Every method blocks.

    Attributes:
        size: The bytes that were stored since the folder was opened or pruned, uncompressed.
        packs: The files that git has made for those.
    """

    def __init__(self, program: str, folder: Path, root: Path) -> None:
        self._program = program
        self._folder = folder
        self._root = root
        self._stored: set[str] = set()
        self.size = 0
        self.packs = 0
        # Always, since a process may have been killed half way through this.
        self._run("init", "--quiet", "--bare", "--template=")
        (folder / "info").mkdir(exist_ok=True)
        (folder / "info/exclude").write_text(_ALWAYS_IGNORED)

    def store(self, contents: Iterable[tuple[str, bytes]]) -> None:
        """Keep each content, which comes with its `blob_id`."""
        batch: dict[str, bytes] = {}
        size = 0
        for blob, data in contents:
            if blob not in self._stored:
                batch[blob] = data
                size += len(data)
            if size > _BATCH_BYTES:
                self._import(batch)
                batch = {}
                size = 0
        if batch:
            self._import(batch)

    def load(self, blobs: Iterable[str]) -> dict[str, bytes]:
        """The contents that have these ids."""
        wanted = set(blobs)
        output = self._run("cat-file", "--batch", input=_lines(wanted)) if wanted else b""
        return dict(_read_batch(output))

    def keep_only(self, blobs: Collection[str]) -> None:
        """Delete every other content."""
        packs = self._folder / "objects/pack"
        old = list(packs.iterdir())
        name = self._run("pack-objects", "--quiet", str(packs / "pack"), input=_lines(blobs))
        self._stored = set(blobs)
        for file in old:
            if file.stem != f"pack-{name.decode().strip()}":
                file.unlink()
        self.size = 0
        self.packs = 0

    def merge(self, ours: bytes, base: bytes, theirs: bytes) -> bytes | None:
        """Both sides' changes to `base`, or `None` if those overlap or a side is binary."""
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            files = [Path(scratch, name) for name in ("ours", "base", "theirs")]
            for file, data in zip(files, (ours, base, theirs), strict=True):
                file.write_bytes(data)
            done = self._spawn("merge-file", "--stdout", *map(str, files))
        return done.stdout if done.returncode == 0 else None

    def ignored(self, paths: Collection[str]) -> set[str]:
        """Those of the root's paths that its `.gitignore` files name."""
        # With `./` in front, git takes no name for one of its special patterns.
        asked = b"".join(b"./%s\0" % os.fsencode(path) for path in paths)
        command = f"--work-tree={self._root}", "check-ignore", "--no-index", "--stdin", "-z"
        output = self._spawn(*command, input=asked).stdout
        return {os.fsdecode(path[2:]) for path in output.split(b"\0") if path}

    def _import(self, batch: dict[str, bytes]) -> None:
        stream = b"".join(b"blob\ndata %d\n%s\n" % (len(data), data) for data in batch.values())
        self._run("fast-import", "--quiet", "--depth=0", input=stream)
        self._stored.update(batch)
        self.size += len(stream)
        self.packs += 1

    def _run(self, *arguments: str, input: bytes = b"") -> bytes:
        done = self._spawn(*arguments, input=input)
        if done.returncode:
            complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise UndoError(f"git {arguments[0]} failed: {complaint}")
        return done.stdout

    def _spawn(self, *arguments: str, input: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        # Nothing is inherited. Without HOME, git finds none of the user's settings.
        environment = {
            "GIT_DIR": str(self._folder),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_DEFAULT_HASH": "sha1",
        }
        try:
            return subprocess.run(
                [self._program, *settings, *arguments],
                input=input,
                capture_output=True,
                cwd=self._folder.parent,
                env=environment,
                timeout=_TIMEOUT,
                start_new_session=True,  # so that Ctrl-C at the terminal does not reach git
            )
        except subprocess.TimeoutExpired:
            raise UndoError(f"git did not end within {_TIMEOUT} s.") from None


def _lines(blobs: Iterable[str]) -> bytes:
    return "".join(f"{blob}\n" for blob in blobs).encode()


def _read_batch(output: bytes) -> Iterator[tuple[str, bytes]]:
    start = 0
    while start < len(output):
        end = output.index(b"\n", start)
        blob, kind, *size = output[start:end].decode().split()
        if kind != "blob":
            raise UndoError("A copy is missing from undo's folder.")
        start = end + 1 + int(size[0])
        yield blob, output[end + 1 : start]
        start += 1
