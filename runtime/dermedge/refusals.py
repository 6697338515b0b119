"""Quoting input, or what a library says about it, in a refusal."""

from dermedge.tables import cell


def brief(cause: object) -> str:
    """One short, printable line."""
    text = cell(str(cause)[:201])
    return text if len(text) <= 200 else f"{text[:197]}..."
