"""Tools for the files under one folder.

`tools` has what the model calls. `root` decides which paths it may use, and `versions` which files
it may replace. `read`, `edit` and `scan` work on text, and `disk` puts a changed file in place.
"""

from .tools import file_tools

__all__ = ["file_tools"]
