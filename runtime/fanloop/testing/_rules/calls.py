"""The rules that pair calls with their results."""

from .._script import Json
from .async_tools import custom_tools, declares_wait
from .request import SERVER_CALLS, Turn, as_blocks
from .toolsets import check_member_result


def check_calls(body: Json, turns: list[Turn]) -> None:
    """Follows each call through the conversation."""
    calls = _Calls(body)
    for turn in turns:
        if turn.role == "assistant":
            calls.read_reply(turn)
        elif turn.role == "user":
            if turn is turns[-1] and calls.code_is_waiting and not body.get("container"):
                raise ValueError("container: required to answer a programmatic call")
            calls.read_results(turn)
    is_resumed = (body.get("resumption") or {}).get("token")
    if turns and not is_resumed:
        calls.require_all_answered(turns[-1].where)


def _is_from_code(call: Json) -> bool:
    """Whether code execution made the call, and not the model directly."""
    return bool((call.get("caller") or {}).get("type", "direct") != "direct")


class _Calls:
    """The state of a conversation's calls, after the turns that it has read so far."""

    def __init__(self, body: Json) -> None:
        self._can_wait = declares_wait(body)
        self._custom_tools = custom_tools(body) if self._can_wait else set()
        self._compacts_on_demand = bool(body.get("compaction"))
        self._used_ids: set[str] = set()
        self._unanswered: dict[str, Json] = {}
        self._running: dict[str, Json] = {}
        self._unfinished_on_server: set[str] = set()

    @property
    def code_is_waiting(self) -> bool:
        return any(map(_is_from_code, self._unanswered.values()))

    def read_reply(self, turn: Turn) -> None:
        self.require_all_answered(turn.where)
        self._unfinished_on_server.clear()
        for block in turn.blocks:
            if block["type"] == "tool_use":
                if block["id"] in self._used_ids:
                    raise ValueError(f"{turn.where}: `tool_use` ids must be unique: {block['id']}")
                self._used_ids.add(block["id"])
                self._unanswered[block["id"]] = block
            elif block["type"] in SERVER_CALLS:
                self._unfinished_on_server.add(block["id"])
            elif "tool_use_id" in block:
                self._unfinished_on_server.discard(block["tool_use_id"])

    def read_results(self, turn: Turn) -> None:
        server_is_waiting = self._unfinished_on_server or self.code_is_waiting
        results = [block for block in turn.blocks if block["type"] == "tool_result"]
        answered: set[str] = set()
        for result in results:
            if result["tool_use_id"] in answered:
                raise ValueError(
                    f"{turn.where}: unexpected `tool_use_id`: a message takes one result "
                    f"for each call, but has more for {result['tool_use_id']}"
                )
            answered.add(result["tool_use_id"])
            self._read_result(turn.where, result)
        self.require_all_answered(turn.where)
        if turn.blocks[: len(results)] != results:
            raise ValueError(f"{turn.where}: `tool_result` blocks must come first")
        if server_is_waiting and len(results) < len(turn.blocks):
            raise ValueError(
                f"{turn.where}: only `tool_result` blocks may follow "
                "an unfinished server tool or programmatic call"
            )

    def require_all_answered(self, where: str) -> None:
        if self._unanswered:
            raise ValueError(
                f"{where}: `tool_use` ids were found without `tool_result` blocks "
                f"immediately after: {', '.join(self._unanswered)}"
            )

    def _read_result(self, where: str, result: Json) -> None:
        call_id = result["tool_use_id"]
        call = self._unanswered.pop(call_id, None) or self._running.pop(call_id, None)
        if call is None:
            raise ValueError(
                f"{where}: unexpected `tool_use_id` found in `tool_result` blocks: {call_id}. "
                "Each must answer a `tool_use` block in the previous message, or a running call"
            )
        if _is_from_code(call):
            _check_result_for_code(where, result)
        if result.get("status") == "running":
            self._check_may_run_on(where, call)
            self._running[call_id] = call
        check_member_result(where, call, result)

    def _check_may_run_on(self, where: str, call: Json) -> None:
        if not self._can_wait:
            raise ValueError(f"{where}: a running result needs the `wait` tool")
        if call["name"] not in self._custom_tools or call.get("toolset_name"):
            raise ValueError(
                f"{where}: a running result must answer a call to "
                "a custom tool that the request defines."
            )
        if self._compacts_on_demand:
            raise ValueError(f"{where}: `compaction` cannot be used after a running result")


def _check_result_for_code(where: str, result: Json) -> None:
    if any(block["type"] != "text" for block in as_blocks(result.get("content"))):
        raise ValueError(f"{where}: the result of a call from code execution must be text")
    if result.get("status") == "running":
        raise ValueError(f"{where}: a call from code execution cannot be left running")
