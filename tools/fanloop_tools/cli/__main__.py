"""Lets `python -m fanloop_tools.cli` stand for the `fanloop` command."""

from . import main

main()
