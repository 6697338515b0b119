"""What the capture process needs of a camera library."""

from collections.abc import Iterator
from typing import Protocol

from dermedge.arrays import Array


class Driver(Protocol):
    """Any method may raise, hang or crash: the daemon then replaces the whole process."""

    period: float  # seconds that a reader must leave between frames; 0 if the camera sets the pace

    def check(self) -> None:
        """Prove that frames still come, without decoding one."""

    def lock(self) -> None:
        """Hold whichever of exposure and white balance is set to "lock" where it now is."""

    def frames(self) -> Iterator[Array]:
        """RGB frames, none of them exposed before this call."""

    def close(self) -> None: ...
