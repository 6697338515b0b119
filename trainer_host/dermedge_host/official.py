"""The label files of ISIC 2019 and HAM10000, rewritten as rows with `image`, `label`, `lesion_id` and `site`."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from dermedge import sheets
from dermedge.sheets import Row, SheetError

log = logging.getLogger(__name__)

CODES = ("mel", "nv", "bcc", "ak", "akiec", "bkl", "df", "vasc", "scc", "unk")
LABEL_FILE = re.compile(r"ISIC.*GroundTruth\.csv|HAM10000_metadata(\.csv|\.tab)?", re.IGNORECASE)
IMAGE_FOLDER = re.compile(r"ISIC.*_Input|HAM10000_images.*", re.IGNORECASE)


def is_ham10000(columns: set[str]) -> bool:
    return {"image_id", "dx"} <= columns


def is_one_hot(columns: set[str]) -> bool:
    return "image" in columns and len(columns.intersection(CODES)) > 1


def from_ham10000(row: Row) -> Row:
    cells = dict(row.cells)
    # `akiec` stays a class of its own: ISIC 2019 split it into AK and SCC, and this file does not say which is which.
    named = {"image": cells.pop("image_id"), "label": cells.pop("dx").upper(), "site": cells.pop("dataset", "")}
    return Row(row.line, {**named, **cells})


def from_one_hot(row: Row) -> Row:
    marks = {code.upper(): cell for code, cell in row.cells.items() if code in CODES}
    marked = [code for code, cell in marks.items() if _number(cell) != 0]
    if len(marked) != 1 or _number(marks[marked[0]]) != 1:
        found = ", ".join(f"{code} = {marks[code]}" for code in marked) or "all are 0"
        raise SheetError(f"line {row.line}: one class must be 1 and the others 0, but {found}")
    return Row(row.line, {name: cell for name, cell in row.cells.items() if name not in CODES} | {"label": marked[0]})


def with_metadata(rows: Sequence[Row], truth: Path) -> list[Row]:
    """Add the columns of the metadata file beside the ground truth: it alone says which images show one lesion."""
    path = truth.with_name(re.sub("GroundTruth", "Metadata", truth.name, flags=re.IGNORECASE))
    if path == truth or not path.exists():
        if not any("lesion_id" in row.cells for row in rows):
            name = "ISIC's metadata file" if path == truth else path.name
            log.warning("%s is not beside %s, so images of one lesion may fall on both sides of a split", name, truth)
        return list(rows)
    try:
        listed = sheets.read(path.read_bytes(), {"image", "lesion_id"}.issubset, "'image' and 'lesion_id'", ["image"])
    except SheetError as error:
        raise SheetError(f"{path.name} beside it: {error}") from error
    metadata = {row.cells["image"]: row.cells for row in listed}
    if lacking := [row.cells["image"] for row in rows if row.cells["image"] not in metadata]:
        log.warning(sheets.listing(f"{path} has no row, and so no lesion, for {len(lacking)} images", lacking))
    return [Row(row.line, metadata.get(row.cells["image"], {}) | row.cells) for row in rows]


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".") or 0)
    except ValueError:
        return None
