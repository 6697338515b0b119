"""Work that a later run need not repeat. A file's name is a hash of all that its content depends on."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from dermedge.bundle.manifest import digest
from dermedge.files import write_atomically
from dermedge_host.errors import WeightsError
from dermedge_host.finetuning.team import Team


class Checkpoint:
    """The leader alone reads and writes it."""

    def __init__(self, team: Team, folder: Path, *causes: object) -> None:
        self._team, self.path = team, folder / f"{digest(repr(causes).encode())[:16]}.pt"

    def load(self) -> Any:
        """What was saved last, or None."""
        data = self._team.from_leader(lambda: self.path.read_bytes() if self.path.exists() else None)
        try:
            return None if data is None else torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, OSError) as error:
            raise WeightsError(f"the checkpoint {self.path} is damaged; delete it to do that part again") from error

    def save(self, value: object) -> None:
        if self._team.leads:
            torch.save(value, buffer := io.BytesIO())
            write_atomically(self.path, buffer.getvalue())
