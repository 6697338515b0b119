"""`tripwire.py FILE MODULE ARGS...` runs the product unchanged, and listens to its SQL.

Once FILE holds a pattern and a number, the process gets SIGKILL that many statements after the next match.
"""

import json
import os
import re
import runpy
import select
import signal
import sqlite3
import sys
import time
from contextlib import suppress
from pathlib import Path

orders, left, connect = Path(sys.argv.pop(1)), None, sqlite3.connect


def listen(statement):
    global left
    if left is None and statement.startswith("INSERT"):
        with suppress(FileNotFoundError, ValueError):
            pattern, after = json.loads(orders.read_bytes())
            if re.search(pattern, statement[:300]):
                orders.unlink()  # whoever removes it first decides
                left = after
    if left == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    left = left and left - 1


def connect_and_listen(*args, **options):
    connection = connect(*args, **options)
    connection.set_trace_callback(listen)
    return connection


sqlite3.connect = connect_and_listen
# libfaketime 0.9.10 fails the system call behind Python 3.11's own sleep.
time.sleep = lambda seconds: select.select([], [], [], seconds)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
