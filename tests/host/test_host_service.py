import sqlite3
import sys
from contextlib import closing

from manager import Manager
from support import Service, eventually, free_port


def test_host_is_ready_without_a_broker_feeds_only_while_its_loop_turns_and_stops_cleanly(tmp_path):
    state, broker = tmp_path / "state", f"mqtt://127.0.0.1:{free_port()}"
    with Manager() as manager:
        command = [sys.executable, "-m", "dermedge_host", "serve", "--state", state, "--broker", broker]
        host = Service(tmp_path / "host.log", *command, env=manager.env)
        try:
            assert [manager.hear(), manager.hear()] == ["READY=1", "WATCHDOG=1"]
            with closing(sqlite3.connect(next(state.glob("*.sqlite")), isolation_level=None)) as intruder:
                intruder.execute("BEGIN EXCLUSIVE")
                assert manager.starves()
                eventually(lambda: "rounds has made no progress" in host.log)
            assert manager.hears("WATCHDOG=1")
            host.process.terminate()
            assert manager.hears("STOPPING=1")
            assert host.process.wait(30) == 0
        finally:
            host.kill()
