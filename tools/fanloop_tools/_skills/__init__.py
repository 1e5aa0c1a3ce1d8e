"""Agent Skills: folders of instructions that the model reads when a task calls for them.

`search` finds the `SKILL.md` files, and `front_matter` reads what each says of itself. `catalog`
decides which are offered, and `tool` gives the model their files.
"""

from .catalog import Skills

__all__ = ["Skills"]
