"""JSON as the data of a server-sent event."""

import json

import msgspec

_encode = msgspec.json.Encoder().encode
# JSON allows these in a string, but a client that uses `splitlines` would end the line there.
_LINE_BREAKS = [(each.encode(), b"\\u%04x" % ord(each)) for each in "\x85\u2028\u2029"]


def json_line(value: object) -> bytes:
    """`value` as JSON in UTF-8, with nothing in it that ends a line."""
    try:
        line = _encode(value)
    except UnicodeEncodeError:  # a message from the browser may hold a lone surrogate
        return json.dumps(value).encode()
    if not line.isascii():
        for character, escape in _LINE_BREAKS:
            line = line.replace(character, escape)
    return line
