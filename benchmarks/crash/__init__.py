"""Break workers and databases at random moments, and count what goes wrong.

`stops` and `races` try a store alone. `trials` tries `Runs` and its watchers under `disruptions`,
and `waits` checks the turns that wait meanwhile.
"""

from . import clock

clock.install()
