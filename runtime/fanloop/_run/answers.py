"""Decides whether a reply is an acceptable answer, and gives its value."""

import inspect
from collections.abc import Mapping
from functools import partial
from itertools import takewhile
from typing import Any

import msgspec
import pydantic

from .._errors import ToolError
from .._event_loop import EventLoop
from .._journal.content import Block, reply_text
from .._output import AnswerCheck, OutputParser
from .._tools.signature import explain, innermost

# The API rules these out. A server that lets them through has not shown the model the schema.
_SIGNS_OF_NO_FORMAT = ("json_invalid", "missing")
_ONLY_JSON = "Do not repeat the schema. Send only your answer's values as JSON, with no code fence."


class InvalidAnswer(Exception):
    """An answer is not acceptable. The message says why, for the caller.

    Attributes:
        note: Asks the model for another.
    """

    def __init__(self, message: str, *, note: str | None = None) -> None:
        super().__init__(message)
        self.note = note or f"{message}\nSend your answer again, mended."


def parse_answer(
    content: list[Block], parser: OutputParser | None, params: Mapping[str, Any]
) -> Any:
    """`params` are the request's, with the format that `parser` reads."""
    if parser is None:
        return reply_text(content)
    # Narration may come before a server tool's blocks, so the answer is the text after those.
    last_texts = list(takewhile(lambda block: block["type"] == "text", reversed(content)))
    try:
        return parser.validate_json(reply_text(reversed(last_texts)))
    except pydantic.ValidationError as error:
        problems = explain(error)
        note = f"Your answer does not fit the schema. Send it again, mended:\n{problems}"
        if any(each["type"] in _SIGNS_OF_NO_FORMAT for each in error.errors()):
            schema = msgspec.json.encode(params["output_config"]["format"]["schema"]).decode()
            note += f"\nThe schema is: {schema}\n{_ONLY_JSON}"
        message = f"The answer does not fit the output type:\n{problems}"
        raise InvalidAnswer(message, note=note) from error


async def validate_answer(output: Any, check: AnswerCheck, deps: Any, loop: EventLoop) -> None:
    """Run the user's check. A sync one may query a database, so it gets a thread."""
    arguments = (output, deps) if check.takes_deps else (output,)
    judge = partial(check.function, *arguments)
    try:
        if inspect.iscoroutinefunction(innermost(check.function)):
            verdict = judge()
        else:
            [verdict] = await loop.run_in_thread(lambda: [judge()])  # trio refuses a bare coroutine
        if inspect.isawaitable(verdict):
            verdict = await verdict
    except pydantic.ValidationError as error:
        raise InvalidAnswer(f"The answer was rejected:\n{explain(error)}") from error
    except (ValueError, ToolError) as error:
        raise InvalidAnswer(f"The answer was rejected: {error}") from error
    if verdict is None or verdict is True or verdict is output:
        return
    if verdict is False:
        raise InvalidAnswer("The answer was rejected.")
    raise TypeError(
        f"validate returned a {type(verdict).__name__}. It returns nothing to accept an answer, "
        "and raises ValueError(reason) to have the model mend it."
    )
