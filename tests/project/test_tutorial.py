"""What the tutorial has a reader save as a file runs by itself."""

import re
from pathlib import Path

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_tutorials_test_needs_no_other_example():
    text = TUTORIAL.read_text("utf-8")
    [source] = re.findall(r"`test_travel.py`.*?```python\n(.*?)```", text, re.S)
    module = {}
    exec(source, module)
    module["test_a_broken_stream_does_not_book_twice"]()
