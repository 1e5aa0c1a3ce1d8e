"""Confines shell commands with bubblewrap.

`settings` has what a user may allow, and `bubblewrap` turns a command into a confined one. What
that command sees is collected in `mounts`: the machine's programs by `system`, its private folders
by `scratch`, and the root by `project`, which draws on `survey`, `names` and `git`. Afterwards
`watch` finds what the command has planted, and `cleanup` sets that aside.
"""

from .bubblewrap import Bubblewrap
from .project import Project
from .scratch import Scratch
from .settings import Sandbox

__all__ = ["Bubblewrap", "Project", "Sandbox", "Scratch"]
