"""A model that does what `fanloop check` asks, and a gateway that can be made to misbehave."""

import json
import re
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fanloop.testing import Failure, call, thinking

PRODUCT = '{"first_factor": 6, "second_factor": 7, "product": 42}'


def obey(body):
    """Answers from the request alone, as a model would."""
    messages = body["messages"]
    history = json.dumps(messages)
    codes = " and ".join(re.findall(r"code is (K\d+)", history))
    if body.get("output_config") or "first_factor" in history:
        return PRODUCT
    if body.get("tools") and len(messages) == 1:
        lockers = (1, 2) if "lockers 1 and 2" in history else (1,)
        thoughts = [thinking("There are six.")] if body.get("thinking") else []
        return [*thoughts, *(call("look_up", locker=number) for number in lockers)]
    if '"running"' in history and not codes:
        return call("wait")
    return f"It is {codes}." if codes and len(messages) > 1 else "OK"


def when(words, step, *, after=0):
    """As `obey`, but gives `step` in a conversation with these words, after so many replies."""

    def respond(body):
        is_due = words in json.dumps(body["messages"]) and len(body["messages"]) > 2 * after
        return step if is_due else obey(body)

    return respond


def without(*fields):
    """A gateway's edit that drops these fields, at any depth."""

    def edit(value):
        if isinstance(value, dict):
            return {key: edit(each) for key, each in value.items() if key not in fields}
        return list(map(edit, value)) if isinstance(value, list) else value

    return edit


@contextmanager
def gateway(upstream, edit, edit_response):
    """Gives the URL of a proxy.

    `edit` gives the body to pass on, or else a `Failure`. If `edit_response` gives `None`, the
    proxy hangs up.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = edit(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            if isinstance(body, Failure):
                return self.answer(body.status, [], json.dumps(body.body))
            headers = {k: v for k, v in self.headers.items() if k.lower() != "content-length"}
            with closing(HTTPConnection(upstream.removeprefix("http://"))) as connection:
                connection.request("POST", self.path, json.dumps(body), headers)
                response = connection.getresponse()
                text = edit_response(response.read().decode())
                if text is None:
                    return None
                return self.answer(response.status, response.getheaders(), text)

        def answer(self, status, headers, text):
            self.send_response(status)
            for name, value in headers:
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
