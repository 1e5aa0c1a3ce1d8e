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

    It refuses these:

    - Calls: a call without a result, a result without a call, a wrong order and a repeated id. An
      error result, and the result of a call from code execution, may hold only text.
    - Messages: an empty message, empty text, and blank text in a message that has no other text. A
      system message may not be out of place, or go to a model before Opus 4.8.
    - The last message: an assistant's that ends in thinking, and a prefill that ends in white
      space.
    - Fallbacks: thinking, `connector_text`, calls and unfinished server calls before a `fallback`
      block.
    - Thinking: what is unsigned, and the scripted model's own after a change to the system prompt,
      the tools or an earlier message.
    - Tools: a bad name for a tool or an argument. A schema must be an object, be valid as draft
      2020-12, and have no `anyOf`, `oneOf` or `allOf` at the top level.
    - Output and strict schemas: open objects, bounds, `oneOf`, untyped parts, and `$defs` or a type
      beside `anyOf`. Opus, Sonnet and Haiku up to 5.5 also refuse recursion, and too many strict
      tools, optional parameters or unions.
    - Settings: sampling parameters, a forced tool beside a thinking budget, more than four cache
      markers, and a longer TTL after a shorter one. `max_tokens: 0` may not go with a stream, a
      thinking budget, an output format, a forced tool or `compaction`.
    - Sizes: an image of over 10 MB as base64, or 5 MB on Bedrock and Vertex, and a body of over
      128 MB, or 20 MB on Bedrock and 30 MB on Vertex.
    - Background calls: a running result without the `wait` tool, or for anything but a direct call
      to a custom tool that the request defines. So too `status` beside `is_error`, two results for
      one call in a turn, and a result after the final one.
    - Tool changes: a `tool_addition` or `tool_removal` without its beta, directly after a paused
      reply, or for a model before Opus 4.8, Sonnet 5.5 or Haiku 5.5. So too the beta for
      definitions on Bedrock and Vertex, a definition of the computer tool, an unknown name, a name
      of another type of tool, and over 4 MB of definitions.
    - Toolsets: a result that does not repeat `toolset_name`, a screenshot with no image, and a
      misplaced `browser_state`.

    Models refuse the following from these versions on. A name of no known family does not.

    ================================  ====  ======  =====  ================
    Refused                           Opus  Sonnet  Haiku  Fable and Mythos
    ================================  ====  ======  =====  ================
    A prefill                         4.6   4.6     5      all
    `tool_choice` of `any` or `tool`  5.5   5.5     none   5.1
    `thinking` that is `disabled`     5.5   5.5     none   all
    `thinking` that is `enabled`      4.7   5       none   5
    ================================  ====  ======  =====  ================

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
