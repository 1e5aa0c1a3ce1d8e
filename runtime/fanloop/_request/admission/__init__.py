"""The one place where a request waits before an attempt.

There is a `Gate` for each account and model, as there is one rate limit. It lets a request through
at once, unless one of these says to wait:

- `Buckets`, our copy of the API's rate limits, which its headers correct.
- `Pace`, which is learned from the failures that no header explains.
- `Prefixes`, while another request is writing the same cold prefix to the prompt cache.

Requests that wait stand in a `Line`. `Buckets`, `Pace` and `Line` have no `await` or clock.
Processes share nothing: each sees the others' use in the headers, or in its own rejections.
"""
