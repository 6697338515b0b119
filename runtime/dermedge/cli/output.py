"""How verdicts and errors are printed."""

import sys
from typing import Any

from dermedge.store.case import HIDDEN
from dermedge.tables import cell


def describe(verdict: dict[str, Any]) -> str:
    if verdict["status"] == HIDDEN:
        return "hidden until labelled"
    if verdict["status"] != "ok":
        return f"no answer: {verdict['status']}" + (f" ({verdict['modality']})" if verdict["modality"] else "")
    return f"{verdict['label']} {verdict['probabilities'][verdict['label']]:.2f}" + "  refer" * verdict["refer"]


def complain(problem: str) -> bool:
    print(f"dermedge: error: {cell(problem)}", file=sys.stderr)
    return True
