"""A server of the 2025 protocol on the standard library: it starts quickly, and can misbehave.

It speaks stdio, or with the argument `http` it prints its port. LOG names a file that gets a line
for each call, TOOLS is JSON that replaces its list of tools, RESOURCES is the number of its
resources, and INSTRUCTIONS holds those.
"""

import json
import os
import sys
import time
import uuid


def listed(name, schema=None, **hints):
    return {"name": name, "inputSchema": schema or {"type": "object"}, "annotations": hints}


EITHER = {
    "type": "object",
    "oneOf": [{"properties": {"id": {"type": "integer"}}}, {"properties": {"slug": {}}}],
}
TOOLS = [
    listed(
        "echo",
        {"type": "object", "properties": {"$top": {}}, "required": ["$top"]},
        readOnlyHint=True,
    ),
    listed("reply", idempotentHint=True),
    listed("either", EITHER),
    *map(
        listed,
        [
            "pid",
            "env",
            "die",
            "hang",
            "refuse",
            "forget",
            "a.b",
            "a_b",
            "a/b",
            "x" * 200,
            "x" * 201,
        ],
    ),
]
if "TOOLS" in os.environ:
    TOOLS = json.loads(os.environ["TOOLS"])
sessions = set()
unread = []


def log(line):
    if "LOG" in os.environ:
        with open(os.environ["LOG"], "a") as file:
            print(line, file=file)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments):
    log(name)
    if name == "die":
        os._exit(1)
    if name == "hang":
        return None
    if name == "freeze":
        time.sleep(arguments["seconds"])
    if name == "babble":
        for _ in range(50):
            print("x" * 10**6, end="", flush=True)
        return None
    if name == "crash":
        return {"error": {"code": -32603, "message": "internal error"}}
    if name == "refuse":
        return {"error": {"code": -32602, "message": "no such city"}}
    if name == "reply":
        return {"result": arguments}
    if name == "become":
        TOOLS[:] = arguments.get("tools", TOOLS)
        sys.argv[1:] = arguments.get("flags", [])
        for _ in range(arguments.get("notices", 1)):
            send(method="notifications/tools/list_changed")
    if name == "ask":  # and read nothing else until the answer has come
        send(id="question", method="elicitation/create", params=arguments)
        while (message := json.loads(line := sys.stdin.readline())).get("id") != "question":
            unread.append(line)
        arguments = message.get("result") or message["error"]["message"]
    if name == "forget":
        sessions.clear()
    value = {"pid": os.getpid(), "env": dict(os.environ)}.get(name, [name, arguments])
    return {"result": {"content": [{"type": "text", "text": json.dumps(value)}]}}


def answer(message):
    params = message.get("params", {})
    if message["method"] == "tools/list" and "restless" in sys.argv:
        log("listed")
        send(method="notifications/tools/list_changed")
    match message["method"]:
        case "initialize":
            about = {
                "protocolVersion": "2025-06-18",
                "serverInfo": {"name": "bare", "version": "1"},
            }
            if "INSTRUCTIONS" in os.environ:
                about["instructions"] = os.environ["INSTRUCTIONS"]
            capabilities = {"tools": {}, **({"resources": {}} if "RESOURCES" in os.environ else {})}
            reply = {"result": {**about, "capabilities": capabilities}}
        case "resources/list":
            start = int(params.get("cursor", 0))
            count = int(os.environ["RESOURCES"])
            end = min(start + max(7, count // 100), count)
            page = [{"uri": f"n://{n}", "name": str(n)} for n in range(start, end)]
            more = {"nextCursor": str(end)} if end < count else {}
            reply = {"result": {"resources": page, **more}}
        case "resources/read":
            content = {"uri": params["uri"], "blob": "A"}
            reply = call(params["uri"], {}) and {"result": {"contents": [content]}}
        case "tools/list" if "silent" in sys.argv:
            reply = None
        case "tools/list" if "fail-once" in sys.argv and "cursor" in params:
            sys.argv.remove("fail-once")
            reply = {"error": {"code": -32603, "message": "not now"}}
        case "tools/list" if "flood" in sys.argv:
            count, size = map(int, sys.argv[-2:])
            page = [{"name": uuid.uuid4().hex, "description": "x" * size} for _ in range(count)]
            reply = {"result": {"tools": page, "nextCursor": uuid.uuid4().hex}}
        case "tools/list" if "refuse-cursor" in sys.argv and "cursor" in params:
            reply = {"error": {"code": -32602, "message": "invalid cursor"}}
        case "tools/list" if "empty-cursor" in sys.argv:
            page = TOOLS[4:] if "cursor" in params else TOOLS[:4]
            is_last = "cursor" in params and "endless" not in sys.argv
            reply = {"result": {"tools": page, **({} if is_last else {"nextCursor": ""})}}
        case "tools/list":
            end = int(params.get("cursor", 0)) + 4
            more = {"nextCursor": str(end)} if end < len(TOOLS) or "endless" in sys.argv else {}
            reply = {"result": {"tools": TOOLS[end - 4 : end], **more}}
        case "tools/call":
            reply = call(params["name"], params.get("arguments"))
        case method:
            if method == "notifications/cancelled":
                log("cancelled")
            reply = {"error": {"code": -32601, "message": "unknown method"}}
    return (
        json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply})
        if reply and "id" in message
        else ""
    )


def serve_http():
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["content-length"])))
            session = self.headers["mcp-session-id"]
            if message["method"] == "initialize":
                sessions.add(session := uuid.uuid4().hex)
            if self.headers["authorization"] != "Bearer right":
                return self.send_error(401)
            if session not in sessions:
                return self.send_error(int(sys.argv[2]) if session else 400)
            body = answer(message).encode()
            self.send_response(200 if body else 202)
            self.send_header("content-type", "application/json")
            self.send_header("mcp-session-id", session)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


if "http" in sys.argv:
    serve_http()
log(os.getpid())
while line := unread.pop(0) if unread else sys.stdin.readline():
    if "mute" not in sys.argv and (text := answer(json.loads(line))):
        print(text, flush=True)
    if json.loads(line)["method"] == "ping":
        log("pinged")
if "stubborn" in sys.argv:
    time.sleep(60)
