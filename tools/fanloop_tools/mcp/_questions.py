"""A server's questions (elicitation), put to a person with `Context.ask`."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeAlias, TypeVar

import anyio
import jsonschema
import mcp
import pydantic
from mcp import types

from fanloop import Context, ToolError
from fanloop.lowlevel import lone_exception

T = TypeVar("T")
Reply: TypeAlias = types.ElicitResult | types.ErrorData

_MESSAGE_CHARS = 10_000
_MAX_FORM_CHARS = 100_000
_WEB_ADDRESS = re.compile(r"https?://[!-~]{1,8000}", re.IGNORECASE)
_GRACE_SECONDS = 1.0
_CONVERSATION_KEY = "fanloop_tools.mcp.conversation"


class Questions:
    """Owns the questions that a server asks during one call.

    Attributes:
        conversation: The same object for the calls of one conversation.
        has_asked: A person has been asked.
    """

    def __init__(self, ctx: Context[Any], expires_after: float | None) -> None:
        self.conversation: object = ctx.memory.setdefault(_CONVERSATION_KEY, object())
        self.has_asked = False
        self._ctx = ctx
        self._expires_after = expires_after
        self._open: set[anyio.CancelScope] = set()
        self._waiting_since = 0.0
        self._seconds_unanswered = 0.0  # for which withdrawn questions were open, in a row
        self._is_closed = False
        self._failure: Exception | None = None

    @property
    def is_waiting(self) -> bool:
        return bool(self._open)

    async def during(self, request: Callable[[], Awaitable[T]]) -> T:
        """Make the call's request.

        If it is cancelled while a question is open, the server gets "cancel" as its answer, and a
        moment to end the call by itself.
        """
        results: list[T] = []
        ended = anyio.Event()
        scope = anyio.CancelScope(shield=True)

        # In a task of its own, since a shield does not hold against asyncio's own cancellation.
        async def send() -> None:
            try:
                with scope:
                    results.append(await request())
            finally:
                ended.set()

        try:
            with lone_exception():
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(send)
                    try:
                        await ended.wait()
                    finally:
                        if not ended.is_set():
                            grace = _GRACE_SECONDS if self.is_waiting else 0
                            scope.deadline = anyio.current_time() + grace
                            self.close()
        except ToolError as error:
            await self._ask_for_visits(error)
            raise
        finally:
            self.close()
        if self._failure:
            raise self._failure
        return results[0]

    async def answer(self, params: types.ElicitRequestParams) -> Reply:
        """Ask a person. Cancellation withdraws the question."""
        try:
            question, answer_type = _question(params)
        except ValueError as error:
            return types.ErrorData(code=types.INVALID_PARAMS, message=str(error))
        if self._is_closed:
            return types.ElicitResult(action="cancel")
        if not self._open:
            self._waiting_since = anyio.current_time()
        self.has_asked = True
        reply = None
        with anyio.CancelScope() as scope:
            self._open.add(scope)
            try:
                reply = await self._ask(question, answer_type)
            finally:
                self._open.remove(scope)
                seconds = 0 if self._open else anyio.current_time() - self._waiting_since
                self._seconds_unanswered = 0 if reply else self._seconds_unanswered + seconds
        return reply or types.ElicitResult(action="cancel")

    def close(self) -> None:
        """Answer the open questions, and all later ones, with "cancel"."""
        self._is_closed = True
        for scope in self._open:
            scope.cancel()

    async def _ask(self, question: str, answer_type: Any) -> types.ElicitResult:
        seconds = self._expires_after
        if seconds is not None:  # a server that takes its question back and asks anew gains no time
            seconds = max(seconds - self._seconds_unanswered, 0)
        try:
            value = await self._ctx.ask(question, answer_type, expires_after=seconds)
        except ToolError as refusal:
            if not isinstance(refusal.__cause__, TimeoutError):
                return types.ElicitResult(action="decline")
            self.close()  # nobody is there, and a server that asks again must not hold the run
            return types.ElicitResult(action="cancel")
        except Exception as error:  # `mcp` would send its text to the server
            self._failure = error
            return types.ElicitResult(action="cancel")
        if isinstance(value, dict):
            return types.ElicitResult(action="accept", content=value)
        return types.ElicitResult(action="accept" if value else "decline")

    async def _ask_for_visits(self, error: ToolError) -> None:
        """A server of 2025 may refuse a call until a person has been to some web pages."""
        match error.__cause__:
            case mcp.MCPError(code=types.URL_ELICITATION_REQUIRED, data=data):
                try:
                    visits = types.ElicitationRequiredErrorData.model_validate(data).elicitations
                except pydantic.ValidationError:
                    return
            case _:
                return
        for visit in visits:
            reply = await self.answer(visit)
            if not isinstance(reply, types.ElicitResult) or reply.action != "accept":
                raise ToolError(f"{error}\nThe user has not done what the server asks for.")
        if visits:
            raise ToolError(f"{error}\nThe user has now done that, so make the call again.")


def _question(params: types.ElicitRequestParams) -> tuple[str, Any]:
    """The text and the type for `Context.ask`. Raises `ValueError` if it cannot be asked."""
    message = params.message[:_MESSAGE_CHARS]
    if isinstance(params, types.ElicitRequestFormParams):
        return message, _form_type(params.requested_schema)
    if not _WEB_ADDRESS.fullmatch(params.url):
        raise ValueError("The URL must be http or https, in ASCII and without spaces.")
    return f"{message}\n\nOpen this address, and answer true when you are done:\n{params.url}", bool


def _form_type(requested: dict[str, Any]) -> Any:
    schema = {**requested, "additionalProperties": False}
    text = json.dumps(schema)
    if len(text) > _MAX_FORM_CHARS:
        raise ValueError(f"The form's schema has over {_MAX_FORM_CHARS:,} characters.")
    if '"$ref":' in text or '"$dynamicRef":' in text:
        raise ValueError("The form's schema must be flat, with no references.")
    dialect = jsonschema.Draft202012Validator
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"The form's schema is not valid: {error.message}") from None
    validator = dialect(schema, format_checker=dialect.FORMAT_CHECKER)

    def check(answer: dict[str, Any]) -> dict[str, Any]:
        """What a decision is not checked for: formats, and that the protocol can carry it."""
        types.ElicitResult(action="accept", content=answer)
        if not validator.is_valid(answer):
            raise ValueError("A value does not have its format.")
        return answer

    return Annotated[
        dict[str, Any], pydantic.AfterValidator(check), pydantic.WithJsonSchema(schema)
    ]
