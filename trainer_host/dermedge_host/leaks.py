"""Images that two sets share, or that show a lesion or patient of the other set.

A bundle holds no identifier, so what it was trained on is listed in a file beside it.
"""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from dermedge import sheets
from dermedge_host import data
from dermedge_host.errors import DataError

log = logging.getLogger(__name__)


def training_beside(bundle: Path) -> Path:
    return bundle.with_name(f"{bundle.name}.training.csv")


def record(bundle: Path, samples: Sequence[data.Sample], validation: Sequence[data.Sample]) -> None:
    """List what the bundle learned from: the samples that were not held back."""
    held = {sample.image for sample in validation}
    data.save([sample for sample in samples if sample.image not in held], training_beside(bundle), hashes=True)


def between(base: Sequence[data.Sample], fleet: Sequence[data.Sample]) -> int:
    """Warn of the fleet's images that the base gives away, and count them."""
    rows = ({**sample.columns, "image": str(sample.image), "sha256": sample.sha256} for sample in base)
    return _report(rows, fleet, "--base")


def from_training(bundle: Path, samples: Sequence[data.Sample]) -> int | None:
    """Warn of the images that the bundle's training gives away, and count them; None if that cannot be known."""
    if not (path := training_beside(bundle)).exists():
        log.info("there is no %s, so these images were not checked against the training images", path)
        return None
    try:
        rows = sheets.read(path.read_bytes(), {"image", "sha256"}.issubset, "'image' and 'sha256'", ["sha256"])
    except sheets.SheetError as error:
        raise DataError(f"{path}: {error}") from error
    return _report((row.cells for row in rows), samples, f"the training of {bundle.name}")


def _report(rows: Iterable[dict[str, str]], samples: Sequence[data.Sample], source: str) -> int:
    known = {key: row["image"] for row in rows for key in (row["sha256"], *data.identifiers(row))}
    found = []
    for sample in samples:
        if sample.sha256 in known:
            found.append(f"{sample.image} is the same image as {known[sample.sha256]}")
        elif shared := [key for key in data.identifiers(sample.columns) if key in known]:
            column = shared[-1].partition("=")[0]
            found.append(f"{sample.image} shares {column} {sample.columns[column]!r} with {known[shared[-1]]}")
    if found:
        heading = f"{len(found)} of {len(samples)} images leak from {source}, so scores will be too good"
        log.warning(sheets.listing(heading, found))
    return len(found)
