"""The rules for a request as a whole that uses async tools. `calls` follows each call."""

from .._script import Json
from .request import Platform, as_blocks, is_older

_WAIT_TYPE = "wait_20261101"


def declares_wait(body: Json) -> bool:
    """Whether the request has the API's own `wait` tool. A custom one of that name is not it."""
    return any(tool.get("type") == _WAIT_TYPE for tool in body.get("tools") or ())


def check_wait_tool(body: Json, platform: Platform, *, supported: bool) -> None:
    """Checks the declaration, without which no result can be running or late."""
    for index, tool in enumerate(body.get("tools") or ()):
        if tool.get("type") != _WAIT_TYPE:
            continue
        where = f"tools.{index}"
        if not supported or platform == "bedrock" or is_older(body["model"], than=(4, 8)):
            # The API's own words for this are not published, so no client may rely on these.
            raise ValueError(f"{where}: this tool type is not available here")
        if tool["name"] != "wait":
            raise ValueError(f"{where}.name: Input should be 'wait'")
        seconds = tool.get("max_wait_seconds", 1)
        if not isinstance(seconds, int) or seconds < 1:
            raise ValueError(f"{where}.max_wait_seconds: Input should be a positive integer")


def custom_tools(body: Json) -> set[str]:
    """The names of the custom tools that the request defines, in `tools` or in a message."""
    tools = list(body.get("tools") or ())
    for message in body["messages"]:
        if message["role"] == "system":
            changes = [block.get("tool") or {} for block in as_blocks(message.get("content"))]
            tools += [change["definition"] for change in changes if "definition" in change]
    return {tool["name"] for tool in tools if (tool.get("type") or "custom") == "custom"}


def without_async_tools(body: Json) -> Json:
    """The request as a gateway passes it on that drops the tools and fields it does not know."""

    def without_status(block: Json) -> Json:
        return {key: value for key, value in block.items() if key != "status"}

    passed = dict(body)
    if body.get("tools"):
        passed["tools"] = [tool for tool in body["tools"] if tool.get("type") != _WAIT_TYPE]
    passed["messages"] = [
        message | {"content": [without_status(block) for block in message["content"]]}
        if message["role"] == "user" and isinstance(message["content"], list)
        else message
        for message in body["messages"]
    ]
    return passed
