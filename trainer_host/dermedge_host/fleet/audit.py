"""The audit log: what was decided, by the operator or by the host itself, in order. Nothing is ever removed."""

import json
from datetime import datetime, timezone
from typing import Any

from dermedge.store.database import Database


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def note(db: Database, event: str, **detail: object) -> None:
    db.insert("audit", at=now(), event=event, detail=json.dumps(detail))


def entries(db: Database, limit: int) -> list[dict[str, Any]]:
    """The last ones, oldest first."""
    rows = db.query("SELECT at, event, detail FROM audit ORDER BY number DESC LIMIT ?", limit)
    return [{"at": at, "event": event, **json.loads(detail)} for at, event, detail in reversed(rows)]
