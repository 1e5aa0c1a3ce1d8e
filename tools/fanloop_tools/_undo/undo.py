"""Undo, as a program sees it."""

import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Self, TypeVar

import anyio
from anyio import to_thread

from fanloop.lowlevel import lone_exception

from .._common import existing_folder
from .cache import new_backup, private_folder
from .git import Git, UndoError, find_git
from .history import History, TurnChanges
from .points import Points
from .restore import Restorer, Undone
from .scan import Scanner, TooLarge
from .versions import Step, database_files

_MAX_UNPRUNED_BYTES = 2**30
_MAX_UNPRUNED_PACKS = 200

T = TypeVar("T")


class Undo(anyio.AsyncContextManagerMixin):
    """Records what turns do to the files under `root`, and takes that back. Use `async with`.

    It owns a private folder of copies, and never changes a repository of the user's. Entering
    raises `UndoError` if git is missing, or if `root` is the home folder or one above that.

    The files of nested repositories and submodules are covered, but not what a `.git` folder or a
    bare repository holds. No link is followed. Files over 1 MB may fill only half of the room for
    copies. The next `Undo` removes the copies that a killed process has left, except that those of
    a `name` stay until it is next closed or expires.

    A file that has no copy is never removed, even if it is new. A later change is in conflict with
    the turn's if it touches the same or adjacent lines, changes a binary file or deletes the file.
    Git gets none of the user's settings or variables, so no attribute, filter or hook applies.

    Args:
        name: Keeps the recorded turns for a later `Undo` with the same root and name. Without one,
            all copies but the backups are removed on leaving.
        exclude: Files and folders that are neither copied nor changed, such as a store, as paths
            from the root or in full. The files that SQLite keeps beside one count as part of it.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        name: str | None = None,
        exclude: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        if isinstance(exclude, str):
            raise TypeError(f"exclude takes a list of paths, as in [{exclude!r}].")
        self._given_root = root
        self._name = name
        self._exclude = list(exclude)
        self._blocks: list[str] = []  # the turn of each open `record` block, the latest last
        self._owner: str | None = None  # the turn to which the changes since the last point belong
        self._too_large: TooLarge | None = None
        self._closing = threading.Event()
        self._lock = threading.Lock()

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._one_thread = anyio.CapacityLimiter(1)
        stack = ExitStack()
        try:
            await self._in_thread(self._open, stack)
            with lone_exception():
                async with anyio.create_task_group() as self._tasks:
                    try:
                        yield self
                    finally:
                        if self._owner is None:  # a turn's last point must still be taken
                            self._closing.set()
        finally:
            with anyio.CancelScope(shield=True):
                await self._in_thread(stack.close)

    def prepare(self) -> anyio.Event:
        """Begin to bring the copies up to date, in the background. The event is set at the end.

        The first point copies every file. Wait for this before a run, so that a `record` block
        does not spend a call's timeout on that.
        """
        return self._start(self._catch_up)

    @asynccontextmanager
    async def record(self, turn: str) -> AsyncIterator[None]:
        """Count all that changes during the block as the work of `turn`, a name of your choice.

        A turn may have many blocks, and they may overlap. If a point cannot be taken, as on a full
        disk, the block still runs, and `Undone.gap` later says why.
        """
        self._blocks.append(turn)
        has_begun = False
        try:
            await self._start(self._switch_owner).wait()
            has_begun = True
            yield
        finally:
            self._blocks.remove(turn)
            switched = self._start(self._switch_owner)
            if has_begun:
                with anyio.CancelScope(shield=True):
                    await switched.wait()

    async def take_back(self, turn: str) -> Undone | None:
        """Reverse a turn's changes and forget them. `None` if the turn has no record.

        Once it has begun to change files, a cancel lets it finish.

        Raises:
            UndoError: The turn is still being recorded, or the copies cannot be read. No file has
                been changed.
        """
        if turn in self._blocks:
            raise UndoError("A tool of that turn is still running.")
        return await self._in_thread(self._take_back, turn)

    def _start(self, take_point: Callable[[], None]) -> anyio.Event:
        """The point is taken in a task of its own, where a tool's native cancel cannot reach it."""
        taken = anyio.Event()

        async def take() -> None:
            with anyio.CancelScope(shield=True):
                await self._in_thread(take_point)
            taken.set()

        self._tasks.start_soon(take)
        return taken

    async def _in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        def locked() -> T:
            with self._lock:  # a native cancel frees the limiter while its thread runs on
                return function(*arguments)

        return await to_thread.run_sync(locked, limiter=self._one_thread)

    # The rest blocks, and runs in one thread at a time.

    def _open(self, stack: ExitStack) -> None:
        if os.name != "posix":
            raise UndoError("Undo works only on systems such as Linux and macOS.")
        root = self._root = existing_folder(self._given_root)
        paths = (os.path.relpath(os.path.realpath(root / each), root) for each in self._exclude)
        excluded = {file for path in paths for file in database_files(path)}
        try:
            self._folder = stack.enter_context(private_folder(root, self._name))
            self._git = Git(find_git(root), self._folder / "git", root)
            self._history = History(self._folder / "turns.json")
        except OSError as error:
            raise UndoError(f"Undo has no folder for its copies: {error}") from error
        scanner = Scanner(root, self._git, excluded, self._closing)
        self._points = Points(root, self._git, scanner, self._closing)
        if self._name is not None:
            stack.callback(self._keep_only_turns)

    def _keep_only_turns(self) -> None:
        with suppress(UndoError, OSError):  # the folder is then larger, until it is swept away
            self._git.keep_only(self._history.sizes())

    def _take_point(self) -> Step:
        if self._too_large:
            raise self._too_large
        try:
            return self._points.take()
        except TooLarge as error:
            self._too_large = error
            raise

    def _catch_up(self) -> None:
        with suppress(UndoError, OSError):  # `record` tries again, and keeps the reason
            if self._owner is None:  # or a block has come first, and this point would cut into it
                self._take_point()
                self._prune_if_due()

    def _switch_owner(self) -> None:
        """Take a point if the changes from now on belong to another turn, or to none."""
        owner = next(iter(self._blocks[-1:]), None)
        if owner == self._owner:
            return
        ending = self._changes_of(self._owner)
        beginning = self._changes_of(owner)
        try:
            step = self._take_point()
            if ending and ending.is_recording:
                ending.steps += [step] if step else []
                ending.unwatched = sorted({*ending.unwatched, *self._points.unwatched})
                ending.is_recording = False
            if beginning:
                beginning.is_recording = True
            self._history.save()
            self._prune_if_due()
        except (UndoError, OSError) as error:
            # Without its first point, a step would take the user's earlier changes for the turn's.
            for turn in filter(None, (ending, beginning)):
                turn.gap = str(error)
                turn.is_recording = False
            with suppress(OSError):
                self._history.save()
        self._owner = owner

    def _changes_of(self, turn: str | None) -> TurnChanges | None:
        return None if turn is None else self._history.turns.setdefault(turn, TurnChanges())

    def _prune_if_due(self) -> None:
        if self._git.size > _MAX_UNPRUNED_BYTES or self._git.packs > _MAX_UNPRUNED_PACKS:
            current = {each.blob for each in self._points.versions.values() if each.blob}
            self._git.keep_only(current | self._history.sizes().keys())

    def _take_back(self, name: str) -> Undone | None:
        self._switch_owner()  # the turn's last point may still be due
        turn = self._history.turns.get(name)
        if turn is None:
            return None
        try:
            backup = new_backup(self._folder)
            undone = Restorer(self._root, self._git).restore(turn.steps, backup)
        except OSError as error:
            raise UndoError(f"Undo cannot use its folder: {error}") from error
        undone.unwatched = [f"{path}/" for path in turn.unwatched]
        undone.gap = turn.gap
        del self._history.turns[name]
        with suppress(OSError):  # taking the turn back again would change nothing
            self._history.save()
        return undone
