"""The states of a held turn, and the steps between them.

A turn has a row in the store, which says whether it is *active*: queued or running. Whoever has the
conversation's lease *holds* the turn. That is a worker for as long as the turn runs, or a caller
for one change, after which it may pass the lease to its own worker. Only the holder changes the
row, the journal or the events. Others post commands.

The row, the journal and the events are written in several commits, in an order that makes a crash
between any two harmless:

- The row becomes active before the journal gets the entries that make work. So no stored prompt or
  decision is left without a worker, and the worst case is a worker that finds nothing to do.
- Events are stored no later than the entries that they lead to. So the next holder can tell which
  of the stored text is in vain, and withdraw it. A watcher that had more withdraws that itself.
- The row stops after the last entry, in one commit with the last events and the end of the lease.
  So a watcher that has seen the end can start the next turn.
- The store refuses that commit while a command is unhandled. So no command is lost.

A holder can vanish in any state. Its lease then expires, and the next holder begins in `STOPPED` or
`QUEUED`, as the row says.
"""

from enum import Enum, auto


class State(Enum):
    STOPPED = auto()  # the row is not active
    QUEUED = auto()  # the row is active, and this holder has not taken the turn
    TAKEN = auto()  # this holder moves commands into the journal, and decides what comes next
    RUNNING = auto()  # the user's function has the conversation, and commands go to its run
    RELEASING = auto()  # the commit that ends the lease is under way
    RELEASED = auto()


class Step(Enum):
    ENQUEUE = auto()
    TAKE = auto()  # to work on the turn, or to end it
    CALL = auto()
    RETURN = auto()
    RELEASE = auto()  # to stop the turn, or to hand it on
    CONFIRM = auto()
    REFUSE = auto()  # a command has come just before the stop


_TRANSITIONS = {
    (State.STOPPED, Step.ENQUEUE): State.QUEUED,
    (State.STOPPED, Step.TAKE): State.TAKEN,
    (State.QUEUED, Step.TAKE): State.TAKEN,
    (State.TAKEN, Step.CALL): State.RUNNING,
    (State.RUNNING, Step.RETURN): State.TAKEN,
    (State.TAKEN, Step.RELEASE): State.RELEASING,
    (State.RELEASING, Step.CONFIRM): State.RELEASED,
    (State.RELEASING, Step.REFUSE): State.TAKEN,
}


def after(state: State, step: Step) -> State:
    """The state that a step leads to. Raises `RuntimeError` if the step is not allowed."""
    if (state, step) not in _TRANSITIONS:
        raise RuntimeError(f"A held turn that is {state.name} cannot {step.name}.")
    return _TRANSITIONS[state, step]
