"""Checks of the disk, and of this user's rights to files and devices."""

import getpass
import os
import shutil
from pathlib import Path

from dermedge import boards
from dermedge.config import Config
from dermedge.doctor.finding import AS_SERVICE, Finding, Findings, Status

LOW_DISK_BYTES, FULL_DISK_BYTES = 2 * 10**9, 2 * 10**8
GPU_NODES = ("nvmap", "dri/renderD*")


def _existing(path: Path) -> Path:
    """The path, or the nearest folder above it that can be seen."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.exists(folder))  # noqa: PTH110


def disk(config: Config, status: Status) -> Findings:
    free = shutil.disk_usage(_existing(config.state)).free
    detail = f"{free / 10**9:.1f} GB free for {config.state}"
    if free < LOW_DISK_BYTES:
        fix = "free some space: every case keeps its image"
        yield Finding("disk", "failed" if free < FULL_DISK_BYTES else "advice", detail, fix)
    else:
        yield Finding("disk", "ok", detail)


def permissions(config: Config, status: Status) -> Findings:
    found = list(_denied(config))
    yield from found or [Finding("permissions", "ok", f"{getpass.getuser()} can use all that is set")]


def _denied(config: Config) -> Findings:
    user, folder, fleet = getpass.getuser(), _existing(config.state), config.fleet
    if not folder.is_dir():
        yield Finding("permissions", "failed", f"{folder} is not a folder", "correct `state`")
    elif not os.access(folder, os.W_OK | os.X_OK):
        own = folder.stat().st_uid == os.getuid()
        fix = f"chmod u+rwx {folder}; or is the disk read-only?" if own else AS_SERVICE
        yield Finding("permissions", "failed" if own else "advice", f"{user} cannot write to {config.state}", fix)
    for secret in filter(None, (fleet.key_file, fleet.password_file, fleet.signing_key_file) if fleet else ()):
        if not os.access(secret, os.R_OK):
            yield Finding("permissions", "advice", f"{user} cannot read {secret}", AS_SERVICE)
        elif secret.stat().st_mode & 0o004:
            fix = f"sudo chgrp dermedge {secret} && sudo chmod 640 {secret}"
            yield Finding("permissions", "advice", f"every user can read {secret}", fix)
    for node in (node for pattern in GPU_NODES for node in Path("/dev").glob(pattern) if boards.detect().cuda):
        if not os.access(node, os.R_OK):
            fix = f"sudo usermod --append --groups {node.group()} {user}, and log in again"
            yield Finding("permissions", "failed", f"{user} cannot use {node}, which CUDA needs", fix)
