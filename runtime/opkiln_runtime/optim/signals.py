"""Keeps Ctrl-C, and any other signal that Python handles, from cutting a step in two."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import threading
from collections.abc import Callable
from itertools import compress
from typing import Any

_NUMBERS = range(1, min(32, _signal.NSIG))  # all but the real-time signals


def uninterrupted(function: Callable[..., None], *arguments: Any) -> None:
    """Calls the function, and only then the handlers of the signals that came meanwhile."""
    if threading.current_thread() is not threading.main_thread():  # where alone handlers run
        return function(*arguments)
    handled = compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS)))
    handlers = {number: _signal.getsignal(number) for number in handled}
    arrived, is_over = [], False

    def hold(number: int, frame: object) -> None:
        if is_over:  # another handler raised while they were being put back
            handlers[number](number, frame)
        else:
            arrived.append((number, frame))

    try:
        for number in handlers:
            _signal.signal(number, hold)
        function(*arguments)
    finally:
        try:
            for number, handler in handlers.items():
                _signal.signal(number, handler)
        finally:
            is_over = True
        for number, frame in arrived:
            handlers[number](number, frame)
