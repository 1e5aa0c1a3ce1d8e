"""A to-do list, with which a model plans a long task and shows how far it has come."""

from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from fanloop import tool


class Todo(TypedDict):
    text: Annotated[str, Field(min_length=1, max_length=500)]
    status: Literal["pending", "in_progress", "done"]


# The list is the call's input. So the journal stores it, a rewind takes it back, and an interface
# finds it in the call's event.
@tool(read_only=True)
async def update_todos(todos: Annotated[list[Todo], Field(max_length=100)]) -> str:
    """Set your to-do list, which the user sees.

    Use it for a task of three steps or more, and update it as you begin and finish each step.

    Args:
        todos: The whole list, in order. It replaces the last one.
    """
    done = sum(todo["status"] == "done" for todo in todos)
    return f"{done} of {len(todos)} done."
