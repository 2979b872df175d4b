"""The one error that the benchmark reports without a traceback."""


class Fault(Exception):
    """Something happened that would make a figure meaningless."""
