"""The reply reader by itself: bytes in, a reply out."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanloop import LimitReached, Limits
from fanloop._request.reader import ReplyReader

TEXT = "Grüße aus 東京 😀\u2028"
INPUT = {"city": "東京"}


class Listener:
    wants_deltas = True

    def __init__(self):
        self.text = ""
        self.calls = []

    def on_block(self):
        pass

    def follows(self, block):
        return True

    def on_delta(self, block, text):
        if block["type"] == "text":
            self.text += text

    def on_call(self, block):
        self.calls.append(block)


def block(index, start, kind, field, whole):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    for place in range(0, len(whole), 5):
        delta = {"type": kind, field: whole[place : place + 5]}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}


def use(id, input):
    return {"type": "tool_use", "id": id, "name": "look", "input": input}


def stream(last_input='{"city": "東京"}'):
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 7, "output_tokens": 1}}},
        *block(0, {"type": "text", "text": ""}, "text_delta", "text", TEXT),
        *block(1, use("a", {}), "input_json_delta", "partial_json", json.dumps(INPUT)),
        *block(2, use("b", {}), "input_json_delta", "partial_json", last_input),
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use"},
            "usage": {"input_tokens": None, "output_tokens": 9},
        },
    ]
    return "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in events).encode()


BODY = stream()


def read(*pieces, limits=None):
    listener = Listener()
    reader = ReplyReader(limits or Limits(), listener)
    for piece in pieces:
        reader.feed(piece)
    return reader, listener


@given(st.lists(st.integers(0, len(BODY)), max_size=40), st.sampled_from([0, 1, 2]))
def test_a_reply_is_the_same_however_its_bytes_are_split(cuts, missing_newlines):
    body = BODY[: len(BODY) - missing_newlines]
    edges = [0, *sorted(cuts), len(BODY)]
    reader, listener = read(*(body[start:end] for start, end in pairwise(edges)))
    reader.eof()
    reply = reader.reply()
    assert reply.content == [{"type": "text", "text": TEXT}, use("a", INPUT), use("b", INPUT)]
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (7, 9)
    assert (listener.text, listener.calls) == (TEXT, [use("a", INPUT)])


def test_a_stream_that_is_cut_anywhere_is_not_whole_and_offers_only_whole_calls():
    reader, listener = read()
    for place in range(len(BODY) - 2):
        reader.feed(BODY[place : place + 1])
        assert not reader.is_whole
        assert TEXT.startswith(reader.text_so_far) and listener.text == reader.text_so_far
        assert listener.calls in ([], [use("a", INPUT)])


@pytest.mark.parametrize(
    ("input", "problem"),
    [
        ('{"city": "東', "not valid JSON"),
        ('{"a": 1} {"b": 2}', "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ('{"a": [[[[1]]]]}', "nested more than 3"),
        (json.dumps({"a": "x" * 100}), "the limit is 100"),
    ],
)
def test_an_unusable_input_is_replaced_by_the_reason(input, problem):
    reader, _ = read(stream(input), limits=Limits(tool_input_depth=3, tool_input_chars=100))
    assert problem in reader.reply().content[-1]["input"]


def test_bytes_after_the_last_event_are_ignored():
    reader, _ = read(BODY, b'data: {"type": "message_stop"}\n\n', b"data: {\n\n")
    assert reader.has_ended and reader.reply().text == TEXT


def test_a_stream_past_its_limit_is_refused():
    with pytest.raises(LimitReached, match="over 100 bytes"):
        read(BODY, limits=Limits(reply_bytes=100))


def test_an_empty_delta_is_not_the_first_piece_that_a_listener_waits_for():
    """The API begins each call's input with one."""
    reader = ReplyReader(Limits(), Listener())

    def feed(**event):
        reader.feed(b"data: %b\n\n" % json.dumps(event | {"index": 0}).encode())

    feed(type="content_block_start", content_block=use("a", {}))
    feed(type="content_block_delta", delta={"type": "input_json_delta", "partial_json": ""})
    assert not reader.is_in_mid_block
    feed(type="content_block_delta", delta={"type": "input_json_delta", "partial_json": "{"})
    assert reader.is_in_mid_block
