"""Stands in for apt-get, useradd, chown and systemctl: `fake_system.py ROOT COMMAND ARGS...`. Every call is logged.

`systemctl start` really runs the installed unit's command, with its paths under ROOT, and waits for READY=1.
"""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from manager import Manager

root, command, args = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
calls, pid_file = root / "calls.log", root / "service.pid"
earlier = calls.read_text() if calls.exists() else ""
calls.write_text(earlier + " ".join([command, *args]) + "\n")


def main_pid():
    try:
        pid = int(pid_file.read_text())
        return 0 if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z" else pid
    except OSError:
        return 0


def start():
    unit = (root / "etc/systemd/system" / args[-1]).read_text()
    words = [f"{root}{word}" if word[0] == "/" else word for word in re.search("ExecStart=(.*)", unit)[1].split()]
    with Manager() as manager, (root / "journal").open("ab") as journal:
        env = {**os.environ, "PYTHONPATH": "", "NOTIFY_SOCKET": manager.variables["NOTIFY_SOCKET"]}
        service = subprocess.Popen(words, stdout=journal, stderr=journal, env=env)
        pid_file.write_text(str(service.pid))
        deadline = time.monotonic() + 60
        while manager.hear(0.1) != "READY=1":
            if service.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"Job for {args[-1]} failed.")


if command == "useradd" and "useradd" in earlier:
    sys.exit(9)
elif command == "systemctl" and args[0] == "start" and not main_pid():
    start()
elif command == "systemctl" and args[0] == "stop":
    if pid := main_pid():
        os.kill(pid, signal.SIGTERM)
    while main_pid():
        time.sleep(0.05)
    pid_file.unlink(missing_ok=True)
elif command == "systemctl" and args[0] == "show":
    print(main_pid() if "--property=MainPID" in args else "active" if main_pid() else "inactive")
