"""The transport of `fanloop.Client` and of the default client, on libcurl.

libcurl reads, decrypts and inflates in C, and hands over bytes in a callback, so a read wakes no
task. The SDK's path costs several times the CPU for each read. Its import also takes over a second,
and leaves so many objects that each full garbage collection stalls the event loop.
"""

import os
import socket
import ssl
import sys
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

import pycurl

from ..._errors import RequestRejected, RunError
from ..._event_loop import EventLoop
from ..client import Endpoint
from ..connection_limit import IDLE_SECONDS, ConnectionLimit
from ..failures import FailureKind, Transient, descriptor_shortage, status_failure, untrusted
from ..request import Request
from .pool import Pool
from .protocol import Receiver, trace_headers
from .proxies import Proxies
from .transfer import REDIRECTS, Transfer

_MOST_REDIRECTS = 10


def _keep_alive(fd: int, purpose: int) -> int:
    """Give up on a silent peer after five probes, as the SDK does. pycurl lacks that option."""
    connection = socket.socket(fileno=fd)
    with suppress(OSError, AttributeError):  # not every system has it
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5)
    connection.detach()
    return 0


_OPTIONS = {
    pycurl.POST: True,
    pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
    # With HTTP/2, many replies would share the fate of one connection.
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
    # Inflating costs CPU and memory for each stream. What is compressed anyway is still decoded.
    pycurl.ACCEPT_ENCODING: "identity",
    pycurl.CONNECTTIMEOUT: 10,
    pycurl.MAXAGE_CONN: IDLE_SECONDS,
    # Enough for a burst to share one look-up, while a retry finds a server that has moved.
    pycurl.DNS_CACHE_TIMEOUT: 1,
    pycurl.TCP_KEEPALIVE: True,
    pycurl.TCP_KEEPIDLE: 60,
    pycurl.TCP_KEEPINTVL: 60,
    pycurl.SOCKOPTFUNCTION: _keep_alive,
    pycurl.NOPROXY: "",  # or libcurl would apply its own reading of NO_PROXY after ours
    pycurl.NOSIGNAL: True,
}


class Connections:
    """Owns the pool of one event loop, and the machine's settings for making connections.

    Making one blocks, as it reads those settings.
    """

    def __init__(self, loop: EventLoop, limit: ConnectionLimit) -> None:
        self.limit = limit
        self._loop = loop
        self._template = pycurl.Curl()  # copying a handle costs less than setting its options
        for option, value in (_OPTIONS | _supported(_trust_options())).items():
            self._template.setopt(option, value)
        self._proxies = Proxies()
        self.pool = Pool(loop, limit.size)

    def transport(self, endpoint: Endpoint) -> "CurlTransport":
        """A transport on these connections."""
        return CurlTransport(endpoint, self)

    def prepare(
        self, url: str, headers: dict[str, str], body: list[bytes], receiver: Receiver
    ) -> Transfer:
        """A POST that is ready to run. The caller closes its handle."""
        proxy = self._proxies.choose(url)
        handle = self._template.duphandle()
        transfer = Transfer(handle, self.pool, self._loop, body, receiver)
        handle.setopt(pycurl.URL, url.encode())
        handle.setopt(pycurl.PROXY, os.fsencode(proxy))
        # To libcurl, `name;` is an empty header, and `name:` removes one of its own.
        lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
        handle.setopt(pycurl.HTTPHEADER, [*lines, "expect:"])
        return transfer


def _trust_options() -> dict[int, Any]:
    """The authorities that the SDK would trust."""
    file = os.environ.get("SSL_CERT_FILE")
    folder = os.environ.get("SSL_CERT_DIR")
    if not (file or folder):
        if sys.platform in ("darwin", "win32"):
            options = (pycurl.SSL_OPTIONS, pycurl.PROXY_SSL_OPTIONS)
            return dict.fromkeys(options, pycurl.SSLOPT_NATIVE_CA)
        file = ssl.get_default_verify_paths().cafile
        if not file:
            return {}  # pycurl looks in the usual places
    # Given a folder too, libcurl would parse the file again for each connection.
    folder = None if file else folder
    return {
        pycurl.CAINFO: file and os.fsencode(file),
        pycurl.CAPATH: folder and os.fsencode(folder),
        pycurl.PROXY_CAINFO: file and os.fsencode(file),
        pycurl.PROXY_CAPATH: folder and os.fsencode(folder),
    }


def _supported(trust_options: dict[int, Any]) -> dict[int, Any]:
    """Windows' Schannel has no folder of authorities, and refuses even to be told of none."""
    supported = {}
    with closing(pycurl.Curl()) as handle:
        for option, value in trust_options.items():
            try:
                handle.setopt(option, value)
            except pycurl.error:
                if option == pycurl.CAPATH and value:
                    raise RequestRejected(
                        "libcurl cannot read SSL_CERT_DIR on this system. Use SSL_CERT_FILE."
                    ) from None
                if value:
                    raise
            else:
                supported[option] = value
    return supported


class CurlTransport:
    """A `Transport` to one endpoint. It owns nothing, so one is made for each request."""

    def __init__(self, endpoint: Endpoint, connections: Connections) -> None:
        self.account = endpoint
        self.address = endpoint.address
        self.connection_limit = connections.limit
        self._connections = connections

    async def send(self, request: Request, receiver: Receiver) -> None:
        url = self.account.url
        trace = trace_headers() if request.is_traced and _may_propagate() else {}
        # Not libcurl's own redirects, which would give another host all headers but the key.
        for _ in range(_MOST_REDIRECTS + 1):
            headers = self.account.headers_for(url, request.settings.betas, trace)
            transfer = self._connections.prepare(url, headers, request.body(), receiver)
            try:
                await transfer.run()
                if transfer.is_success and transfer.code == pycurl.E_OK:
                    return
                if not (target := _redirect_target(transfer, url)):
                    if transfer.status in REDIRECTS:
                        receiver.begin(transfer.status, transfer.headers)
                    raise self._failure(transfer)
                url = target
            finally:
                transfer.handle.close()
        raise RequestRejected(
            f"{self.address} redirected the request over {_MOST_REDIRECTS} times."
        )

    def _failure(self, transfer: Transfer) -> Transient | RunError | ConnectionError:
        if transfer.is_success:
            return ConnectionError(transfer.message)
        if transfer.status:
            text = transfer.error_body.decode(errors="replace")
            return status_failure(transfer.status, transfer.headers, text)
        if transfer.code in (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE):
            return untrusted(self.address, transfer.message)
        if transfer.code == pycurl.E_SEND_FAIL_REWIND:
            detail = f"{self.address}: the connection closed with no response"
            return Transient("connection failed", detail, kind=FailureKind.DROPPED)
        if transfer.upload.began is None and (shortage := descriptor_shortage(transfer.message)):
            return shortage
        if transfer.upload.began is None:
            kind = FailureKind.UNREACHABLE
        elif transfer.upload.is_recent and not transfer.handle.getinfo(pycurl.NUM_CONNECTS):
            kind = FailureKind.STALE  # libcurl tries only a few, and the pool may hold many
        else:
            kind = FailureKind.DROPPED
        return Transient("connection failed", f"{self.address}: {transfer.message}", kind=kind)


def _may_propagate() -> bool:
    """The SDK's switch for trace headers holds here too."""
    return os.environ.get("ANTHROPIC_OPEN_TELEMETRY_PROPAGATION", "").lower() != "false"


def _redirect_target(transfer: Transfer, url: str) -> str | None:
    """Where to send the request again, if anywhere."""
    if transfer.status not in REDIRECTS:
        return None
    target: str = transfer.handle.getinfo(pycurl.REDIRECT_URL) or ""
    try:
        scheme = urlsplit(target).scheme
    except ValueError:
        return None
    # A conversation that is under TLS never leaves it.
    is_safe = scheme == "https" or scheme == urlsplit(url).scheme
    return target if is_safe else None
