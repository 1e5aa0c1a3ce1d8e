"""What the server does with a request before a model sees it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ._rules.request import MAX_BODY_BYTES, Platform, placed_blocks
from ._script import Failure, Json

BYTES_PER_TOKEN = 4

_BEDROCK_PATH = re.compile(r"/model/(?P<model>.+)/invoke(?P<stream>-with-response-stream)?$")
_VERTEX_PATH = re.compile(r"/publishers/anthropic/models/(?P<model>.+):(?:streamR|r)awPredict$")
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class Refused(Exception):
    """The request gets this failure, and uses no step of the script."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class Request:
    """One request for a message.

    Attributes:
        sent: The body as the client sent it.
        body: The body as the direct API would get it, with all of its thread's history.
        tokens: An estimate of the size of `body`.
        received: When it came, by the model's clock.
    """

    sent: Json
    body: Json
    tokens: int
    platform: Platform
    betas: frozenset[str]
    received: float

    @property
    def is_refresh(self) -> bool:
        """Whether it asks for no real reply, and so can only be meant to keep the cache warm."""
        max_tokens = self.body.get("max_tokens")
        return max_tokens == 0 or (max_tokens == 1 and not self.body.get("stream"))


def read_request(path: str, headers: dict[str, str], data: bytes, *, received: float) -> Request:
    """Raises `Refused`. Bedrock and Vertex move some of the body's fields into the path."""
    bedrock = _BEDROCK_PATH.search(path)
    vertex = _VERTEX_PATH.search(path)
    platform: Platform
    if bedrock:
        platform = "bedrock"
        from_path = {"model": bedrock["model"], "stream": bool(bedrock["stream"])}
    elif vertex:
        platform = "vertex"
        from_path = {"model": vertex["model"]}
    elif path.endswith("/v1/messages"):
        platform = "anthropic"
        from_path = {}
    else:
        raise Refused(Failure(404, message=f"The scripted model does not serve {path}"))

    sent = _parse(data, MAX_BODY_BYTES[platform])
    if bedrock and "cache_control" in sent:
        raise Refused(Failure(400, message="cache_control: Extra inputs are not permitted"))
    return Request(
        sent=sent,
        body=sent | from_path,
        tokens=len(data) // BYTES_PER_TOKEN,
        platform=platform,
        betas=frozenset(headers.get("anthropic-beta", "").replace(",", " ").split()),
        received=received,
    )


def _parse(data: bytes, max_bytes: int) -> Json:
    if len(data) > max_bytes:
        message = f"Request exceeds the maximum size of {max_bytes // 10**6} MB"
        raise Refused(Failure(413, message=message))
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"The request body is not valid JSON: {error}"
        raise Refused(Failure(400, message=message)) from None


def refuse_removed(body: Json, removed: Mapping[str, Failure | None]) -> None:
    """Raises `Refused` if the request refers to a container, a file or a URL in `removed`."""
    container = body.get("container") or {}
    container_id = container.get("id", "") if isinstance(container, dict) else container
    if container_id in removed:
        message = f"Container not found: {container_id}"
        raise Refused(removed[container_id] or Failure(404, message=message))

    dead_links: list[str] = []
    for index, holder in enumerate(body["messages"]):
        for place, block in placed_blocks(f"messages.{index}", holder):
            source = block["source"] if isinstance(block.get("source"), dict) else block
            file_id = source.get("file_id", "")
            if file_id in removed:
                message = f"File not found: {file_id}"
                raise Refused(removed[file_id] or Failure(404, message=message))
            if source.get("type") == "url" and source["url"] in removed:
                failure = removed[source["url"]]
                if failure:
                    raise Refused(failure)
                dead_links.append(place)
    if dead_links:
        raise Refused(
            Failure(
                400,
                message="Unable to download the file. Please verify the URL and try again.",
                error_code="media_download_failed",
                details={"paths": dead_links},
            )
        )
