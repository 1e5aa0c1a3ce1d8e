"""Chooses a request's proxy by the SDK's rules, so that both transports take the same way.

urllib and libcurl each read these settings differently. The SDK's own code is private and slow to
import, so a test compares the two instead.
"""

import ipaddress
import urllib.request
from contextlib import suppress
from urllib.parse import SplitResult, quote, unquote, urlsplit

from ..._errors import RequestRejected

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Proxies:
    """The proxy settings of the environment, or else of the system. Making one blocks."""

    def __init__(self) -> None:
        self._by_scheme = urllib.request.getproxies()
        self._exemptions = [entry.strip() for entry in self._by_scheme.get("no", "").split(",")]

    def choose(self, url: str) -> str:
        """The proxy's URL, in a form that libcurl cannot misread. It is empty for no proxy."""
        target = urlsplit(url)
        scheme = target.scheme if self._by_scheme.get(target.scheme) else "all"
        proxy = self._by_scheme.get(scheme)
        if not proxy or any(_exempts(entry, target) for entry in self._exemptions):
            return ""
        try:
            return _spelled_out(proxy)
        except ValueError:
            # Neither the value nor the cause is quoted, since either may hold a password.
            raise RequestRejected(
                f"{scheme.upper()}_PROXY must have the form http://user:password@host:port, "
                "with any /, ? or # in the password percent-encoded."
            ) from None


def _exempts(entry: str, target: SplitResult) -> bool:
    """Whether one entry of `NO_PROXY` covers the target. A malformed entry covers nothing."""
    if entry in ("", "*"):
        return entry == "*"
    try:
        pattern = urlsplit(_as_pattern(entry))
        return (
            pattern.scheme in ("all", target.scheme)
            and _unusual_port(pattern) in (None, _unusual_port(target))
            and _covers_host(pattern, target.hostname or "")
        )
    except ValueError:
        return False


def _as_pattern(entry: str) -> str:
    """An entry as a URL. A host that begins with `*` includes its subdomains."""
    if "://" in entry:
        return entry
    address, slash, prefix = entry.partition("/")
    with suppress(ValueError):
        is_ipv6 = ipaddress.ip_address(address).version == 6
        return f"all://[{address}]{slash}{prefix}" if is_ipv6 else f"all://{entry}"
    is_exact = entry.lower() == "localhost" or entry.startswith("[")
    return f"all://{entry}" if is_exact else f"all://*{entry}"


def _covers_host(pattern: SplitResult, host: str) -> bool:
    name = pattern.hostname or "*"
    if name == "*":
        return True
    if name.startswith("*."):
        return host.endswith(name[1:])
    if name.startswith("*"):
        return f".{host}".endswith(f".{name[1:]}")
    if pattern.path[1:].isdigit():
        return ipaddress.ip_address(host) in ipaddress.ip_network(name + pattern.path, strict=False)
    return host == name


def _unusual_port(url: SplitResult) -> int | None:
    return None if url.port == _DEFAULT_PORTS.get(url.scheme) else url.port


def _spelled_out(proxy: str) -> str:
    """Left to itself, libcurl assumes port 1080, and refuses an `@` or a space in a password."""
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if not parts.hostname:
        raise ValueError("no host")
    # The SDK has a SOCKS proxy look up the server's name, and libcurl calls that socks5h.
    scheme = "socks5h" if parts.scheme == "socks5" else parts.scheme
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    port = parts.port or _DEFAULT_PORTS.get(scheme, 1080)
    if not (parts.username or parts.password):
        return f"{scheme}://{host}:{port}"
    user = quote(unquote(parts.username or ""), safe="")
    password = quote(unquote(parts.password or ""), safe="")
    return f"{scheme}://{user}:{password}@{host}:{port}"
