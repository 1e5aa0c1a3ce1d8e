"""A server of the 2025 protocol on the standard library: it starts quickly, and can misbehave.

It speaks stdio, or with the argument `http` it prints its port. LOG names a file that gets a line
for each call, and TOOLS is JSON that replaces its list of tools.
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


def log(line):
    if "LOG" in os.environ:
        with open(os.environ["LOG"], "a") as file:
            print(line, file=file)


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
    if name == "forget":
        sessions.clear()
    value = {"pid": os.getpid(), "env": dict(os.environ)}.get(name, [name, arguments])
    return {"result": {"content": [{"type": "text", "text": json.dumps(value)}]}}


def answer(message):
    params = message.get("params", {})
    match message["method"]:
        case "initialize":
            about = {
                "protocolVersion": "2025-06-18",
                "serverInfo": {"name": "bare", "version": "1"},
            }
            reply = {"result": {**about, "capabilities": {"tools": {}}}}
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
for line in sys.stdin:
    if "mute" not in sys.argv and (text := answer(json.loads(line))):
        print(text, flush=True)
    if json.loads(line)["method"] == "ping":
        log("pinged")
if "stubborn" in sys.argv:
    time.sleep(60)
