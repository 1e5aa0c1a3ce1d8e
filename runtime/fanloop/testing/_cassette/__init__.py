"""Record real runs once, and replay them offline.

`cassette` is what users hold. Inside its block, a `TapeRecorder` or a `Player` amends the settings
of each run that begins. `tape` is the file, and `difference` says how a request departs from it.
"""
