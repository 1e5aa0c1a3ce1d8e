"""One run: the handle that its caller holds, the loop, and how the loop gets its replies."""
