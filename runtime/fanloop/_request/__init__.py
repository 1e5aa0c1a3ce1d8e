"""The path of one `Request`, from the outside in:

1. `Recovery` changes a history that is too large, or that the API turns down, and asks again.
2. `Model` passes the request through the agent's middleware, its `CacheKeeper` and any `Thread`.
3. `Model` then retries it, as its `Backoff` allows, and takes the fallback models.
4. `admission` is the one place where it waits before an attempt.
5. An `Attempt` sends it once through a `Transport`, and feeds the response to a `ReplyReader`.
6. On that way, a `Joiner` holds a busy reply's deltas until the event loop's next tick.
"""
