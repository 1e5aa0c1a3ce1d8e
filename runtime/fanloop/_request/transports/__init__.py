"""The ways to send one request: through libcurl, or through a client of the SDK."""
