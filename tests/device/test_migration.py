"""A store that version 0.1.0 wrote: nine drawn cases, six labels, a sealed group, a proposal and an update."""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

from dermedge.console.api import create_app
from dermedge.device import Who
from support import jpeg


def test_a_schema_1_store_opens_whole(make_daemon, tmp_path):
    (path := tmp_path / "device/device.sqlite").parent.mkdir()
    path.write_bytes(gzip.decompress((Path(__file__).parent / "fixtures/schema-1.sqlite.gz").read_bytes()))
    before = {}
    with closing(sqlite3.connect(path)) as old:
        assert old.execute("PRAGMA user_version").fetchone() == (1,)
        for (table,) in old.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            rows = old.execute(f"SELECT * FROM {table}")
            before[f"SELECT {', '.join(column[0] for column in rows.description)} FROM {table}"] = set(rows)
    daemon = make_daemon()
    device, http = daemon.device, create_app(daemon).test_client()
    assert all(rows <= set(device.db.query(sql)) for sql, rows in before.items())

    cases = http.get("/v1/cases").json
    assert [case["label"] for case in cases] == [None] * 3 + ["even"] + ["ringed"] * 5
    assert {(case["basis"], case["head"], case["hidden"]) for case in cases} == {(None, None, False)}
    assert len(http.get("/v1/cases?only=referred&search=ZOË").json) == 8
    assert http.get("/v1/agreement").json["releases"] == [{"release": 3, "cases": 6, "agreed": 5, "blind": 0}]
    assert http.get("/v1/cases/1/thumbnail").mimetype == "image/jpeg"
    assert http.get("/v1/proposals").json[0]["cases"] == [7, 8]
    assert device.label(2, "ringed", basis="histopathology").sealed_group == 1
    assert device.capture(jpeg(), Who()).number == 11
