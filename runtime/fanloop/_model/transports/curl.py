"""The transport of `fanloop.Client` and of the default client, on libcurl.

libcurl reads, decrypts and inflates in C, and hands over bytes in a callback, so a read wakes no
task. The SDK's path costs several times the CPU for each read. Its import also takes over a second,
and leaves so many objects that each full garbage collection stalls the event loop.
"""

import os
import ssl
import sys
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import pycurl

from ..._errors import RequestRejected, RunError
from ..._event_loop import EventLoop
from ..client import Endpoint
from ..failures import FailureKind, Transient, status_failure, untrusted
from .pool import Pool
from .protocol import Receiver, WireRequest
from .transfer import Transfer

_MOST_REDIRECTS = 10
_OPTIONS = {
    pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
    # With HTTP/2, many replies would share the fate of one connection.
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
    # Inflating costs CPU and memory for each stream. What is compressed anyway is still decoded.
    pycurl.ACCEPT_ENCODING: "identity",
    pycurl.CONNECTTIMEOUT: 10,
    pycurl.MAXAGE_CONN: 30,  # seconds idle; with fewer, a slow tool would cost a TLS handshake
    pycurl.NOSIGNAL: True,
}


class Connections:
    """Owns the pool of one event loop, and the machine's settings for making connections.

    Making one blocks, as it reads those settings.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._pool = Pool(loop)
        self._options = _OPTIONS | _trust_options()
        self._proxies = urllib.request.getproxies()

    def transport(self, endpoint: Endpoint) -> "CurlTransport":
        """A transport on these connections."""
        return CurlTransport(endpoint, self)

    def prepare(
        self, url: str, headers: dict[str, str], body: list[bytes], receiver: Receiver
    ) -> Transfer:
        """A POST that is ready to run. The caller closes its handle."""
        transfer = Transfer(self._pool, self._loop, body, receiver)
        handle = transfer.handle
        for option, value in self._options.items():
            handle.setopt(option, value)
        handle.setopt(pycurl.URL, url.encode())
        handle.setopt(pycurl.PROXY, os.fsencode(self._proxy_for(url)))
        # To libcurl, `name;` is an empty header, and `name:` removes one of its own.
        lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
        handle.setopt(pycurl.HTTPHEADER, [*lines, "expect:"])
        return transfer

    def close(self) -> None:
        """Close all connections."""
        self._pool.close()

    def _proxy_for(self, url: str) -> str:
        """The proxy's URL. An empty one tells libcurl to use none."""
        parts = urlsplit(url)
        proxy = self._proxies.get(parts.scheme) or self._proxies.get("all")
        if not proxy:
            return ""
        is_exempt = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        return "" if is_exempt(parts.netloc, self._proxies) else proxy


def _trust_options() -> dict[int, Any]:
    """The authorities that the SDK would trust."""
    file = os.environ.get("SSL_CERT_FILE")
    folder = os.environ.get("SSL_CERT_DIR")
    if not (file or folder):
        if sys.platform in ("darwin", "win32"):
            return {pycurl.SSL_OPTIONS: pycurl.SSLOPT_NATIVE_CA}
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


class CurlTransport:
    """A `Transport` to one endpoint. It owns nothing, so one is made for each request."""

    def __init__(self, endpoint: Endpoint, connections: Connections) -> None:
        self.account = endpoint
        self.address = endpoint.address
        self._connections = connections

    async def send(self, request: WireRequest, receiver: Receiver) -> None:
        url = self.account.url
        # Not libcurl's own redirects, which would give another host all headers but the key.
        for _ in range(_MOST_REDIRECTS + 1):
            headers = self.account.headers_for(url, request.betas)
            transfer = self._connections.prepare(url, headers, request.body, receiver)
            try:
                await transfer.run()
                if transfer.is_success and transfer.code == pycurl.E_OK:
                    return
                if not (target := _redirect_target(transfer, url)):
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
        if transfer.upload.began is None:
            kind = FailureKind.UNREACHABLE
        elif transfer.upload.is_recent and not transfer.handle.getinfo(pycurl.NUM_CONNECTS):
            kind = FailureKind.STALE  # libcurl tries only a few, and the pool may hold many
        else:
            kind = FailureKind.DROPPED
        return Transient("connection failed", f"{self.address}: {transfer.message}", kind=kind)


def _redirect_target(transfer: Transfer, url: str) -> str | None:
    """Where to send the request again. Other redirects than these would drop its body."""
    if transfer.status not in (307, 308):
        return None
    target: str = transfer.handle.getinfo(pycurl.REDIRECT_URL) or ""
    try:
        scheme = urlsplit(target).scheme
    except ValueError:
        return None
    # A conversation that is under TLS never leaves it.
    is_safe = scheme == "https" or scheme == urlsplit(url).scheme
    return target if is_safe else None
