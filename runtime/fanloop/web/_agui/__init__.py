"""The AG-UI protocol, version 1.0. Only `response` does I/O."""
