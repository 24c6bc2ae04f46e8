"""Keeps the time of a long tape linear in its length."""

import gc

LONG_TAPE = 1000  # records
_NEVER = 1 << 30


class FullCollectionPause:
    """While it lives, the garbage collector makes no full collection, each of which would walk every record.

    It still collects young objects, so short-lived cycles do not pile up.
    """

    _threshold = _NEVER

    def __init__(self) -> None:
        young, middle, self._threshold = gc.get_threshold()
        gc.set_threshold(young, middle, _NEVER)

    def __del__(self) -> None:
        if self._threshold != _NEVER:  # or else an earlier pause restores it
            gc.set_threshold(*gc.get_threshold()[:2], self._threshold)
