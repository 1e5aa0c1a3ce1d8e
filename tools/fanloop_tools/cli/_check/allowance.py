"""The limit on what a check spends.

A `Budget` can be exceeded by one request, and trusts the server's counts. This limit is a promise,
so a request is sent only if its worst case fits, and counts as that unless the server says less.
"""

import json

from fanloop import ModelRequest, Usage
from fanloop.lowlevel import list_price

from .._exits import Exit

_DEFAULT_WORTH = Usage(input_tokens=40_000)
_TOKENS_WITHOUT_A_PRICE = 50_000
_LEAST_BYTES_PER_TOKEN = 2
_ADDED_TOKENS = 1000  # the API adds instructions of its own for tools and formats
# The server has turned the request down. One whose connection failed may have been served.
_FREE_ERRORS = ("HTTP", "RequestRejected", "ContextOverflow")


class AllowanceSpent(Exception):
    """The next request could go over the limit."""


class Allowance:
    """Owns the limit, and the account of what counts towards it.

    Attributes:
        limit: In dollars if the model `has_price`, and otherwise in tokens.
        reported: What the server has counted.
        unreported: The worst case of the requests that it may bill, but has not counted in full.
    """

    def __init__(self, model: str, max_usd: float | None) -> None:
        default_usd = list_price(model, _DEFAULT_WORTH)
        if max_usd and not default_usd:
            raise Exit(
                f"--max-usd cannot hold, as no price is known for {model}. "
                f"Leave it out, and the limit is {_TOKENS_WITHOUT_A_PRICE:,} tokens."
            )
        self.has_price = bool(default_usd)
        self.limit = max_usd or default_usd or _TOKENS_WITHOUT_A_PRICE
        self.reported = Usage()
        self.unreported = Usage()
        self._model = model

    def cost(self, usage: Usage) -> float:
        """In the unit of the limit."""
        return (list_price(self._model, usage) or 0) if self.has_price else usage.total_tokens

    def require(self, worst: Usage) -> None:
        """Raise `AllowanceSpent` unless so much more can be spent."""
        if self.cost(self.reported + self.unreported + worst) > self.limit:
            raise AllowanceSpent

    def charge(self, usage: Usage, error: str | None, worst: Usage) -> None:
        """Count one attempt, which has failed if there is an `error`."""
        self.reported += usage
        is_free = error is not None and error.startswith(_FREE_ERRORS)
        is_counted = error is None and input_tokens(usage) > 0
        if not (is_free or is_counted):
            self.unreported += worst


def worst_case(request: ModelRequest) -> Usage:
    """All the input is written to the cache, which is dearest, and the reply fills `max_tokens`."""
    size = len(json.dumps([request.system, request.tools, request.messages, request.params]))
    return Usage(
        cache_creation_input_tokens=size // _LEAST_BYTES_PER_TOKEN + _ADDED_TOKENS,
        output_tokens=request.params["max_tokens"],
    )


def input_tokens(usage: Usage) -> int:
    """All the input, whether or not it was read from the cache or written to it."""
    return usage.total_tokens - usage.output_tokens
