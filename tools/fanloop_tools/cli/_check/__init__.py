"""`fanloop check`: tries fanloop's features on the user's endpoint, with the real loop.

`command` prints what each function of `features` finds. Those make their runs through a `Probe`,
which keeps the evidence and stays within an `Allowance`. What a server has said passes through
`secrets` before it is shown.
"""

from .command import CheckOptions, check_command

__all__ = ["CheckOptions", "check_command"]
