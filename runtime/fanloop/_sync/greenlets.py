"""Makes an event loop's greenlet behave as a thread would, once gevent has patched threads.

The loop then shares one OS thread and one hub with its callers, its tools and its stores. That is
wanted, since a socket of gevent's works only in the hub that made it.
"""

import asyncio
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, Literal

import sniffio

_Side = Literal["loop", "family", "others"]


def are_threads_greenlets() -> bool:
    """Whether gevent has patched threads. Raises `RuntimeError` if it did so too late."""
    monkey = sys.modules.get("gevent.monkey")
    if not (monkey and monkey.is_module_patched("threading")):
        return False
    # Greenlets would share the thread-local state of anyio, which is imported with sniffio.
    if not isinstance(sniffio.thread_local, threading.local):
        raise RuntimeError(
            "gevent patched threads after fanloop or anyio was imported. Call "
            "gevent.monkey.patch_all() first, such as at the top of gunicorn.conf.py."
        )
    return True


class LoopGreenlet:
    """Owns what sets the current greenlet, and those that it spawns, apart from all others.

    asyncio keeps the running loop and the hooks of async generators for each OS thread, so they are
    swapped at each switch. Otherwise every greenlet would seem to be async code, in which Django
    refuses to query, and another event loop, such as gunicorn's, would close our generators.
    """

    def __init__(self) -> None:
        self._gevent = sys.modules["gevent"]
        self._greenlet = self._gevent.getcurrent()
        self._family: dict[str, Any] = {}  # gevent hands it on to each greenlet that is spawned
        self._greenlet.spawn_tree_locals = self._family
        self._is_frozen = False
        self._parked: list[Any] = []
        self._side: _Side = "others"
        self._hidden: dict[_Side, tuple[asyncio.AbstractEventLoop | None, Any]] = {}
        self._change_to("loop")
        self._next_tracer = sys.modules["greenlet"].settrace(self._on_switch)
        self._is_passing_on = False
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            with suppress(ValueError):  # no signal reaches another OS thread than the main one
                signal.signal(signal.SIGINT, self._on_ctrl_c)

    def pass_on(self, error: BaseException) -> None:
        """A signal's exception lands in whichever greenlet runs, but is meant for the main one."""
        self._is_passing_on = False
        self._gevent.get_hub().handle_system_error(type(error), error)

    def freeze(self) -> None:
        """In a forked child, let none of them run again. Unlike threads, they survive a fork."""
        self._is_frozen = True
        current = self._gevent.getcurrent()
        if self._is_in_family(current):  # a tool has forked
            current.spawn_tree_locals = {}

    def _on_ctrl_c(self, *_: object) -> None:
        """Keep Ctrl-C out of the event loop, unless it has kept the last one waiting."""
        if self._gevent.getcurrent() is not self._greenlet or self._is_passing_on:
            raise KeyboardInterrupt
        self._is_passing_on = True
        self._gevent.get_hub().loop.run_callback_threadsafe(self.pass_on, KeyboardInterrupt())

    def _on_switch(self, event: str, greenlets: tuple[Any, Any]) -> None:
        _, target = greenlets
        if self._is_frozen:
            if self._is_in_family(target):
                self._parked.append(target)  # the garbage collector would unwind it
                sys.call_tracing(self._park, ())  # or debuggers would stay switched off
        elif target is self._greenlet:
            self._change_to("loop")
        else:
            self._change_to("family" if self._is_in_family(target) else "others")
        if self._next_tracer:
            self._next_tracer(event, greenlets)

    def _is_in_family(self, greenlet: Any) -> bool:
        return getattr(greenlet, "spawn_tree_locals", None) is self._family

    def _park(self) -> None:
        while True:
            self._gevent.get_hub().switch()

    def _change_to(self, side: _Side) -> None:
        if side == self._side:
            return
        running = asyncio._get_running_loop()  # noqa: SLF001
        self._hidden[self._side] = running, sys.get_asyncgen_hooks()
        self._side = side
        running, hooks = self._hidden.get(side, (None, (None, None)))
        asyncio._set_running_loop(running)  # noqa: SLF001
        sys.set_asyncgen_hooks(*hooks)
