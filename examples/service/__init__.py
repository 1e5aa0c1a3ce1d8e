"""A shop's support desk, as a service to start from. Run it with `python -m examples.service`."""
