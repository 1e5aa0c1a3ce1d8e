"""Whether a function can do without deps, so that a run which lacks them fails before it pays."""

import re

# Types are read as text, since one that is imported only for type checking cannot be resolved.
_ADMITS_NONE = re.compile(
    r"^([\w.]*\.)?(None|NoneType|object|Any|[+~-]\w+)$|^(typing\.)?Optional\[|\| None$|^None \|"
)


def admits_none(annotation: str) -> bool:
    """Whether `None` is a value of the type that is written so."""
    return _ADMITS_NONE.search(annotation) is not None
