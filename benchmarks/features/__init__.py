"""The features that are timed. Each module lists its own in `CASES`.

A row there has the feature, its unit, the small and the large size, and the case. A case takes a
size, and is a context manager that gives the function to time.
"""
