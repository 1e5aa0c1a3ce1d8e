"""Shows the coding agent's to-do list as a list."""

from typing import Any

from rich.text import Text

from ._text import one_line

_MARKS = {"pending": ("[ ]", ""), "in_progress": ("[>]", "bold"), "done": ("[x]", "dim")}


def todo_lines(name: str, input: dict[str, Any], indent: str = "") -> list[Text] | None:
    """The lines for a call that sets the list, or `None` for any other call."""
    todos = input.get("todos")
    if name != "update_todos" or not isinstance(todos, list):
        return None
    lines = []
    for todo in todos:
        if not (isinstance(todo, dict) and "text" in todo):
            return None
        marking = _MARKS.get(str(todo.get("status", "pending")))
        if marking is None:
            return None
        mark, style = marking
        lines.append(Text(f"  {indent}  {mark} {one_line(str(todo['text']))}", style))
    return [Text(f"  {indent}To do:{'' if lines else ' nothing'}", "cyan"), *lines]
