"""The requests that the Messages API refuses.

Each check raises `ValueError` with the place and the rule, in the API's words where they are
known. The rules share no code with the runtime, so that a mistake there cannot hide itself here.
"""

from collections.abc import Collection

from msgspec.json import encode

from .._script import Json
from .async_tools import check_wait_tool
from .cache import check_cache_markers, check_prewarming
from .calls import check_calls
from .messages import check_messages
from .models import check_ending, check_settings
from .request import MAX_BODY_BYTES, Platform, merge_turns
from .signatures import check_signatures
from .tool_changes import check_tool_changes
from .tools import check_tools_and_output
from .toolsets import check_toolsets

_MAX_MESSAGES = 100_000


def check_request(
    body: Json,
    *,
    platform: Platform = "anthropic",
    betas: Collection[str] = (),
    async_tools: bool = True,
    tool_changes: bool = True,
    paused: bool = False,
) -> None:
    """Raise `ValueError`, naming the place and the rule, if the API would refuse this request.

    Args:
        body: The request's JSON, in the direct API's form.
        platform: `"bedrock"` and `"vertex"` have lower limits for images and whole requests.
        betas: The names in the request's `anthropic-beta` header.
        async_tools: False for a server that has none. Nor have Bedrock and models before Opus 4.8.
        tool_changes: False for a server that takes no `tool_addition` and `tool_removal` blocks.
        paused: The last message is a reply that stopped with `pause_turn`, and so is no prefill.
            One that holds a server's call or its result is taken for such a reply anyway.
    """
    if len(encode(body)) > MAX_BODY_BYTES[platform]:
        raise ValueError(f"the request is larger than {MAX_BODY_BYTES[platform] // 10**6} MB")
    try:
        _check_fields(body)
        check_settings(body)
        check_prewarming(body)
        check_tools_and_output(body)
        check_toolsets(body.get("tools") or [], betas)
        check_wait_tool(body, platform, supported=async_tools)
        turns = merge_turns(body["messages"])
        check_messages(body, turns, platform)
        check_tool_changes(body, turns, platform, betas, supported=tool_changes)
        check_calls(body, turns)
        check_cache_markers(body, turns)
        check_signatures(body, turns)
        check_ending(body, is_paused=paused)
    except KeyError as error:
        raise ValueError(f"{error.args[0]}: Field required") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"a field of the request has the wrong type: {error}") from error


def _check_fields(body: Json) -> None:
    for field in ("model", "max_tokens", "messages"):
        if field not in body:
            raise ValueError(f"{field}: Field required")
    for field in ("temperature", "top_p", "top_k"):
        if field in body:
            raise ValueError(f"{field}: Extra inputs are not permitted")
    if not isinstance(body["max_tokens"], int) or body["max_tokens"] < 0:
        raise ValueError("max_tokens: Input should be an integer of at least 0")
    if not 0 < len(body["messages"]) <= _MAX_MESSAGES:
        raise ValueError(f"messages: between 1 and {_MAX_MESSAGES:,} messages are required")
