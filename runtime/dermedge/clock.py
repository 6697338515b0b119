"""A Pi has no battery for its clock, and TLS fails on one that is far behind."""

import time
from pathlib import Path


def wrong_clock() -> str | None:
    """Why this machine's clock cannot be right, where it alone can tell."""
    if time.time() < Path(__file__).stat().st_mtime - 86_400:
        return f"this machine's clock is wrong: {time.strftime('%Y-%m-%d')} is before this software was installed"
    return None
