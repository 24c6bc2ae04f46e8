"""Settings from environment variables."""

import os


def whole_number(name: str, least: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, got {text!r}")
    return int(text) if text else None
