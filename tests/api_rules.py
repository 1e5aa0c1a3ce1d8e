"""Requests that the API is believed to refuse or accept, and the words that they are written in.

tests/testing/test_rules.py holds the scripted model to these, and tests/live.py the real API.
"""

import base64
import json
import struct
import zlib

from fanloop.testing import call, text, thinking

MEBIBYTE = 2**20


def user(*content):
    return {
        "role": "user",
        "content": [text(each) if isinstance(each, str) else each for each in content],
    }


def assistant(*content):
    return {**user(*content), "role": "assistant"}


def system(*content):
    return {**user(*content), "role": "system"}


def request(*messages, **fields):
    return {
        "model": "claude-sonnet-5-6",
        "max_tokens": 100,
        "messages": list(messages) or [user("Hi")],
        **fields,
    }


def use(id="a", **fields):
    return {**call("f"), "id": id, **fields}


def result(id="a", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": "ok", **fields}


def definition(name="f", **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


def marked(ttl="5m"):
    return {**text("x"), "cache_control": {"type": "ephemeral", "ttl": ttl}}


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def with_tool(schema, **fields):
    return request(tools=[definition(input_schema=schema, **fields)])


def with_argument(schema, **fields):
    return with_tool(closed(a=schema), **fields)


def with_output(schema, **fields):
    return request(output_config={"format": {"type": "json_schema", "schema": schema}}, **fields)


def member(name, content, family="browser", **fields):
    """A request that answers one call to a member of a toolset."""
    answer = result(content=content, **{"toolset_name": family, **fields})
    return request(
        user("Hi"),
        assistant(use(name=name, toolset_name=family)),
        user({key: value for key, value in answer.items() if value is not None}),
        tools=[{"type": f"{family}_toolset_20260801"}, WAIT],
    )


def image(characters=120):
    """A real PNG of one pixel, padded to this length in base64."""

    def chunk(kind, data):
        checksum = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)

    head = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0))
    tail = chunk(b"IDAT", zlib.compress(b"\0\0")) + chunk(b"IEND", b"")
    padding = characters // 4 * 3 - len(head + chunk(b"paDd", b"") + tail)
    data = base64.b64encode(head + chunk(b"paDd", bytes(padding)) + tail).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


HI = user("Hi")
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
IMAGE = image()
FROM_CODE = use(caller={"type": "code_execution_20260120", "tool_id": "s"})
WAIT = {"type": "wait_20261101", "name": "wait"}
LATE = [
    HI,
    assistant(use()),
    user(result(status="running")),
    assistant("Waiting"),
    user(result(status="completed")),
]
RUNNING = result(status="running")
ASYNC = [definition(), WAIT]
WAITING = [*LATE[:3], assistant(use("w", name="wait"))]
BASH = {"type": "bash_20250124", "name": "bash"}
BROWSER = {"type": "browser_toolset_20260801"}
TABS = {"type": "browser_state", "tabs": []}
FALLBACK = {
    "type": "fallback",
    "from": {"model": "claude-fable-5"},
    "to": {"model": "claude-opus-4-8"},
}
CONNECTOR = {"type": "connector_text", "connector_text": "Looking.", "signature": "foreign"}
REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
TEXT = {"type": "string"}
MAYBE_TEXT = {"anyOf": [TEXT, {"type": "null"}]}
DEFINED = {"$ref": "#/$defs/it"}
TREE = closed(a=DEFINED) | {"$defs": {"it": closed(a={"type": "array", "items": DEFINED})}}
OLDER = "claude-sonnet-5-5"

FORCED = {"tools": [definition()], "tool_choice": {"type": "tool", "name": "f"}}
NO_THINKING = {"thinking": {"type": "disabled"}}
BUDGETED = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2000}
SMALL = "claude-haiku-4-5"

REFUSED = [
    ("prefill", request(HI, assistant("It is"))),
    ("prefill", request(HI, assistant("It is"), model="claude-opus-4-6")),
    ("prefill", request(HI, assistant("It is"), model="claude-fable-5")),
    ("trailing whitespace", request(HI, assistant("It is "), model=SMALL)),
    ("final block", request(HI, assistant("a", thinking("") | {"signature": "x"}), model=SMALL)),
    ("tool_choice", request(**FORCED)),
    ("tool_choice", request(**FORCED | {"tool_choice": {"type": "any"}}, model="claude-opus-5-5")),
    ("tool_choice", request(**FORCED, model="claude-fable-5-1")),
    ("forces tool use", request(**FORCED, **BUDGETED, model=SMALL)),
    ("thinking.type.disabled", request(**NO_THINKING)),
    ("thinking.type.disabled", request(**NO_THINKING, model="claude-fable-5")),
    ("thinking.type.enabled", request(**BUDGETED, model="claude-opus-4-7")),
    ("max_tokens: Field required", {"model": "m", "messages": [HI]}),
    ("at least 0", request(max_tokens=-1)),
    ("0 cannot be combined with stream", request(max_tokens=0, stream=True)),
    ("0 cannot be combined with thinking", request(**BUDGETED | {"max_tokens": 0}, model=SMALL)),
    ("0 cannot be combined with output_config", with_output(closed(a=TEXT), max_tokens=0)),
    ("0 cannot be combined with a forced", request(**FORCED, max_tokens=0, model=SMALL)),
    (
        "0 cannot be combined with compaction",
        request(max_tokens=0, compaction={"type": "summarize"}),
    ),
    ("temperature", request(temperature=0)),
    ("between 1 and", request(messages=[])),
    ("wrong type", request("Hi")),
    ("surrogates", request(user("\ud800"))),
    ("non-empty", request(HI, assistant(), HI)),
    ("non-whitespace", request(user(" \n"))),
    ("non-whitespace", request(HI, assistant(use()), user(result(content=[text("")])))),
    ("stop_reason", request(HI, assistant("x") | {"stop_reason": "end_turn"}, HI)),
    ("citations", request(user(text("x") | {"citations": [{}]}))),
    ("`document` blocks", request(HI, assistant({"type": "document"}), HI)),
    (
        "an image must be",
        request(user({"type": "image", "source": {"type": "base64", "media_type": "image/bmp"}})),
    ),
    ("without `tool_result`", request(HI, assistant(use()))),
    ("without `tool_result`", request(HI, assistant(use(), use("b")), user(result()))),
    ("unexpected `tool_use_id`", request(user(result()))),
    ("unexpected `tool_use_id`", request(HI, assistant(use()), user(result(), result()))),
    ("must come first", request(HI, assistant(use()), HI, user(result()))),
    (
        "must be unique",
        request(HI, assistant(use()), user(result()), assistant(use()), user(result())),
    ),
    ("call id", request(HI, assistant(use("a.b")), user(result("a.b")))),
    ("must be an object", request(HI, assistant(use(input="{")), user(result()))),
    ("cannot be empty", request(HI, assistant(use()), user(result(is_error=True, content="")))),
    ("must be text", request(HI, assistant(use()), user(result(is_error=True, content=[IMAGE])))),
    ("only `tool_result`", request(HI, assistant(use(), SEARCH), user(result(), "and"))),
    ("container", request(HI, assistant(FROM_CODE), user(result()))),
    (
        "programmatic",
        request(tools=[definition(strict=True, allowed_callers=["code_execution_20260120"])]),
    ),
    ("`wait` tool", request(*LATE)),
    ("`wait` tool", request(*LATE, tools=[definition(), definition("wait")])),
    ("must be unique", request(tools=[WAIT, definition("wait")])),
    ("should be 'wait'", request(tools=[WAIT | {"name": "pause"}])),
    ("positive integer", request(tools=[WAIT | {"max_wait_seconds": 0.5}])),
    ("not available", request(tools=[WAIT], model="claude-haiku-4-5")),
    ("the request defines", request(*LATE, tools=[WAIT])),
    ("the request defines", request(*WAITING, user(result("w", status="running")), tools=ASYNC)),
    (
        "the request defines",
        request(HI, assistant(use(name="bash")), user(RUNNING), tools=[BASH, WAIT]),
    ),
    ("the request defines", member("navigate", "Going.", status="running")),
    ("without `tool_result`", request(*WAITING, user(result(status="completed")), tools=ASYNC)),
    ("one result for each", request(*LATE[:2], user(RUNNING, result()), tools=ASYNC)),
    ("one result for each", request(*LATE[:-1], user(RUNNING), user(result()), tools=ASYNC)),
    ("unexpected `tool_use_id`", request(*LATE, assistant("x"), user(RUNNING), tools=ASYNC)),
    ("must come first", request(*LATE[:-1], user("and", result()), tools=ASYNC)),
    *(
        (rule, request(*LATE[:-1], user(result(**fields)), tools=ASYNC))
        for rule, fields in (
            ("cannot be combined", {"status": "failed", "is_error": True}),
            ("cannot be combined", {"status": "completed", "is_error": False}),
            ("must be one of", {"status": "done"}),
            ("cannot be empty", {"status": "failed", "content": ""}),
            ("must be text", {"status": "failed", "content": [IMAGE]}),
        )
    ),
    ("`compaction` cannot", request(*LATE, tools=ASYNC, compaction={"type": "summarize"})),
    ("has no name", request(tools=[BROWSER | {"name": "web"}])),
    ("only once", request(tools=[BROWSER, BROWSER])),
    ("must be unique", request(tools=[BROWSER, definition("browser")])),
    ("`toolset_name`", member("navigate", "Done.", toolset_name=None)),
    ("`toolset_name`", member("navigate", "No.", toolset_name=None, is_error=True)),
    ("`toolset_name`", request(HI, assistant(use()), user(result(toolset_name="browser")))),
    ("one `browser_state`", member("list_tabs", [text("None."), TABS])),
    ("takes `browser_state`", member("navigate", [TABS, TABS])),
    ("takes `browser_state`", member("key", [TABS], family="computer")),
    ("needs an image", member("zoom", "Here.")),
    ("'5m' or '1h'", request(user(marked("2h")))),
    ("must match", request(tools=[definition("a b")])),
    ("must be unique", request(tools=[definition(), definition()])),
    ("maximum of 4", request(user(*[marked()] * 4, "x"), cache_control={"type": "ephemeral"})),
    ("must not come after", request(user(marked("1h")), system=[marked()])),
    ("top-level ttl", request(user(marked("1h")), cache_control={"type": "ephemeral"})),
    ("needs its signature", request(HI, assistant(thinking("Hm."), "x"), HI)),
    ("cannot come first", request(system("x"), HI)),
    ("must follow a user", request(HI, assistant("x"), system("x"))),
    ("must be last", request(HI, system("x"), HI)),
    ("must be text", request(HI, system(IMAGE))),
    ("must follow a user", request(HI, assistant(use()), system("x"), user(result()))),
    ("non-empty", request(HI, system())),
    ("not supported on this model", request(HI, system("x"), model="claude-haiku-4-5-20251001")),
    ("clear_at", request(HI | {"clear_at": "never"})),
    ("clear_at", request(HI, system(marked()) | {"clear_at": "next_user_message"})),
    ("not permitted for role user", request(user(REMOVAL), tools=[definition()])),
    ("non-empty", request(HI, assistant("a", "", "b"), HI)),
    ("non-whitespace", request(HI, assistant(" ", use()), user(result()))),
    (
        "from code execution must be text",
        request(HI, assistant(FROM_CODE), user(result(content=[IMAGE])), container="box"),
    ),
    (
        "cannot be left running",
        request(
            HI, assistant(FROM_CODE), user(result(status="running")), container="box", tools=[WAIT]
        ),
    ),
    ("`connector_text` block cannot", request(HI, assistant(CONNECTOR, FALLBACK, "x"), HI)),
    ("`tool_use` block cannot", request(HI, assistant(use(), FALLBACK, "x"), user(result()))),
    ("`server_tool_use` block cannot", request(HI, assistant(SEARCH, FALLBACK, "x"), HI)),
    ("input_schema: Field required", request(tools=[{"name": "f"}])),
    ("should be 'object'", with_tool({})),
    ("2020-12", with_argument({"type": "array", "items": [TEXT]})),
    ("2020-12", with_argument({"type": "number", "minimum": 0, "exclusiveMinimum": True})),
    ("2020-12", with_argument(TEXT | {"required": False})),
    ("2020-12", with_argument(TEXT | {"anyOf": None})),
    *(
        ("at the top level", with_tool(closed() | {keyword: [closed()]}))
        for keyword in ("anyOf", "oneOf", "allOf")
    ),
    ("Property keys", with_tool(closed(**{"$filter": TEXT}))),
    ("additionalProperties", with_tool({"type": "object"}, strict=True)),
    ("additionalProperties", with_argument({"type": "object"}, strict=True)),
    ("'minimum' is not", with_argument({"type": "integer", "minimum": 1}, strict=True)),
    (r"For 'anyOf', '\$defs'", with_output({"anyOf": [DEFINED, TEXT], "$defs": {"it": closed()}})),
    ("For 'anyOf', 'type'", with_output(closed(a=MAYBE_TEXT | TEXT))),
    (
        "additionalProperties",
        with_output(closed(a=DEFINED) | {"$defs": {"it": {"type": "object"}}}),
    ),
    ("'oneOf' is not", with_output({"oneOf": [TEXT, closed()]})),
    ("'maxLength' is not", with_output({"type": "array", "items": TEXT | {"maxLength": 3}})),
    ("minItems", with_output({"type": "array", "items": TEXT, "minItems": 2})),
    ("format 'path'", with_output(TEXT | {"format": "path"})),
    ("type is missing", with_output(closed(a={}))),
    ("type is missing", with_output(closed(a=True))),
    ("non-empty array", with_output(closed(a={"enum": []}))),
    ("must be strings", with_output(closed(a={"enum": [[1]]}))),
    ("declared type", with_output(closed(a={"type": ["string", "null"], "enum": ["a", None]}))),
    ("must name a definition", with_output(closed(a=DEFINED))),
    ("cannot combine", with_output(closed(a={"allOf": [MAYBE_TEXT, TEXT]}))),
    ("Recursive", with_output(TREE, model=OLDER)),
    ("optional", with_output(closed(**{f"p{n}": TEXT for n in range(25)}), model=OLDER)),
    ("union", with_output(closed(**{f"p{n}": MAYBE_TEXT for n in range(17)}), model=OLDER)),
    (
        "strict tools",
        request(
            tools=[definition(f"f{n}", input_schema=closed(), strict=True) for n in range(21)],
            model=OLDER,
        ),
    ),
]

# These hold ids, signatures or turns that only a scripted model would have written.
ACCEPTED_IF_GENUINE = [
    request(
        HI,
        HI,
        assistant("a"),
        assistant(use(), use("b")),
        user(result("b")),
        user(result(content=""), "and"),
    ),
    request(HI, assistant(SEARCH)),
    request(HI, assistant(SEARCH), assistant(FOUND, "x"), HI),
    request(HI, assistant(use(), SEARCH), user(result()), assistant(FOUND), HI, system("x")),
    request(HI, assistant(FROM_CODE), user(result()), container="box"),
    request(*LATE, tools=ASYNC),
    request(*LATE[:-1], user(RUNNING), assistant("x"), user(result()), tools=ASYNC),
    request(*LATE[:-1], user(result(status="failed"), "and"), tools=ASYNC),
    request(*LATE[:-1], user(result(status="completed", content="")), tools=ASYNC),
    request(*LATE[:-1], HI, tools=ASYNC),
    request(*WAITING, user(result("w"), result(status="completed")), tools=ASYNC),
    request(HI, assistant(use()), user(result(status="completed"))),
    member("navigate", [text("Done."), TABS]),
    member("list_tabs", [TABS]),
    member("screenshot", [IMAGE], family="computer"),
    member("screenshot", "No screen.", is_error=True),
    request(user(marked("1h"), marked(), marked(), "x"), cache_control={"type": "ephemeral"}),
    request(HI, assistant(thinking("") | {"signature": "foreign"}), HI, assistant()),
    request(HI, assistant(FROM_CODE), user(result(content=[text("x")])), container="box"),
    request(HI, assistant("a", SEARCH, FOUND, FALLBACK, CONNECTOR, use()), user(result())),
]
ACCEPTED = [
    request(HI, assistant("It is"), model=SMALL),
    request(**FORCED, model="claude-sonnet-5"),
    request(**NO_THINKING, model="claude-sonnet-5"),
    request(**NO_THINKING, model="claude-haiku-5-5"),
    request(**BUDGETED, model=SMALL),
    request(HI, assistant("It rains.", " ", "It is cold.", "\n"), HI),
    request(HI, system("x"), system("y"), assistant("z"), HI),
    request(HI, system("x") | {"clear_at": "next_user_message"}, assistant("z"), HI),
    request(HI, assistant("x"), system() | {"output_config": {"effort": "low"}}, HI),
    with_argument({"oneOf": [TEXT, {"type": "integer", "minimum": 1}]}),
    with_tool(closed(minimum=TEXT | {"pattern": "^a+$", "default": "a"}), strict=True),
    with_output({"anyOf": [closed(a=TEXT), {"type": "null"}], "description": "Either."}),
    with_output({"type": "array", "items": DEFINED, "$defs": {"it": closed(a=MAYBE_TEXT)}}),
    with_output({"enum": ["yes", "no"]}),
    with_output(TREE),
]

THREADS = "message-threads-2026-08-12"
MARKER = {"cache_control": {"type": "ephemeral"}}
MISMATCH = "thread_fingerprint_mismatch"


def continuing(reply, **fields):
    return request(thread={"type": "continue", "previous_message_id": reply["id"]}) | fields


# What is wrong with a continue of `request(thread={"type": "create"})`, and the error.
THREAD_ERRORS = [
    ({"system": None}, 400, None),
    ({"tools": [definition()]}, 400, None),
    ({"thread": {"type": "continue"}}, 400, None),
    ({"model": OLDER}, 400, MISMATCH),
    ({"tool_choice": {"type": "none"}}, 400, MISMATCH),
    ({"thinking": {"type": "adaptive"}}, 400, MISMATCH),
    ({"output_config": {"effort": "low"}}, 400, MISMATCH),
    (MARKER, 400, MISMATCH),
    ({"thread": {"type": "continue", "previous_message_id": "msg_0"}}, 404, "thread_not_found"),
    ({"messages": [user(IMAGE)]}, 404, "thread_not_found"),
    ({"messages": [user(result())]}, 400, None),
    ({"compaction": {"type": "summarize"}}, 400, None),
    (
        {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
        400,
        "thread_unsupported_request",
    ),
]

CITABLE = {
    "type": "document",
    "source": {"type": "text", "media_type": "text/plain", "data": "It rains."},
    "citations": {"enabled": True},
}
LONG = "Be exact and brief. " * 500


def cached():
    """A request whose tools, system prompt and messages are of one size, each with a marker."""
    return request(
        user(text(LONG) | MARKER),
        system=[text(LONG) | MARKER],
        tools=[definition(description=LONG, **MARKER)],
    )


# A change to `cached()`, and how many of its three levels are still read.
CACHE_CHANGES = [
    ({"max_tokens": 50}, 3),
    ({"max_tokens": 0}, 3),
    ({"tool_choice": {"type": "auto"}}, 3),
    ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, 2),
    ({"messages": [user(LONG), assistant("Yes"), user(marked())]}, 3),
    ({"messages": [user("Hi", text(LONG) | MARKER)]}, 2),
    ({"messages": [user(text(LONG) | MARKER, IMAGE)]}, 2),
    ({"tool_choice": {"type": "none"}}, 2),
    ({"output_config": {"effort": "low"}}, 2),
    ({"system": [text("Hi"), text(LONG) | MARKER]}, 1),
    ({"output_config": {"format": {"type": "json_schema", "schema": closed(a=TEXT)}}}, 1),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}, *cached()["tools"]]}, 1),
    ({"messages": [user(text(LONG) | MARKER, CITABLE)]}, 1),
    ({"tools": [definition("g", description=LONG, **MARKER)]}, 0),
    ({"model": OLDER}, 0),
]

CUT = {
    "stop_reason": "max_tokens",
    "stop_details": {"type": "max_tokens", "resumption": {"type": "available", "token": "t"}},
}


def streamed(index, block, *deltas, **ending):
    """A block's events, with the fields of a resumption, which a script has no words for."""
    events = [
        {"type": "content_block_start", "content_block": block},
        *({"type": "content_block_delta", **delta} for delta in deltas),
        {"type": "content_block_stop", **ending},
    ]
    frames = [f"event: {e['type']}\ndata: {json.dumps(e | {'index': index})}\n\n" for e in events]
    return "".join(frames).encode()


def text_delta(text, **fields):
    return {"delta": {"type": "text_delta", "text": text}, **fields}
