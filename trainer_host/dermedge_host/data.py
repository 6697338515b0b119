"""Data sets: a folder with one subfolder a class, or a CSV with `image` and `label` columns."""

import csv
import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dermedge import names
from dermedge.arrays import Array
from dermedge.errors import ImageError, LabelError
from dermedge.files import write_atomically
from dermedge.inference.classifier import in_parallel
from dermedge.inference.images import find_images, read_image
from dermedge.learning.groups import link
from dermedge_host.errors import DataError
from dermedge_host.progress import progress

Result = TypeVar("Result")

KIN_COLUMNS = ("patient_id", "group", "lesion_id")  # widest first
MAX_TITLE_ROWS = 50
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}  # how tools and people write a missing identifier


@dataclass(frozen=True)
class Sample:
    image: Path
    label: str
    columns: dict[str, str]  # the other cells of its row, by column name


def column_name(text: str) -> str:
    return names.identity(text).replace(" ", "_").replace("-", "_")


def load(path: Path) -> list[Sample]:
    samples = _from_folders(path) if path.is_dir() else _from_csv(path)
    if not samples:
        raise DataError(f"{path}: no labelled images; give a folder with one subfolder a class, or a CSV with rows")
    classes = names.distinct(sample.label for sample in samples)
    if len(classes) > names.MAX_CLASSES:
        raise DataError(f"{path}: {len(classes)} classes, and at most {names.MAX_CLASSES} are allowed")
    unique: dict[Path, Sample] = {}
    for sample, position in zip(samples, names.positions((s.label for s in samples), classes), strict=True):
        first = unique.setdefault(sample.image, Sample(sample.image, classes[position], sample.columns))
        if first.label != classes[position]:
            raise DataError(f"{path}: {sample.image} is labelled both {first.label!r} and {sample.label!r}")
    _refuse([f"{image}: no such file" for image in unique if not image.is_file()])
    return list(unique.values())


def save(samples: Sequence[Sample], path: Path) -> None:
    """Write a CSV that `load` reads back, wherever the images lie."""
    buffer = io.StringIO()
    rows = [[os.path.relpath(sample.image.resolve(), path.parent.resolve()), sample.label] for sample in samples]
    # A leading space keeps a spreadsheet from taking a cell for a formula; `load` strips it.
    csv.writer(buffer).writerows(
        [" " * (cell[0] in "=+-@") + cell for cell in row] for row in [["image", "label"], *rows]
    )
    write_atomically(path, buffer.getvalue().encode())


def kin(samples: Sequence[Sample]) -> list[str]:
    """A key for each sample, shared by all that have a patient, group or lesion in common, and by no others."""
    keys = [[f"{name}={names.identity(s.columns[name])}" for name in KIN_COLUMNS if name in s.columns] for s in samples]
    roots = link(keys)
    # The smallest key of a family does not depend on the order of rows, nor on where the data lies.
    own = [keys_[0] if keys_ else "/".join(s.image.parts[-2:]) for keys_, s in zip(keys, samples, strict=True)]
    smallest: dict[int, str] = {}
    for root, key in zip(roots, own, strict=True):
        smallest[root] = min(key, smallest.get(root, key))
    return [smallest[root] for root in roots]


def each_frame(samples: Sequence[Sample], work: Callable[[int, Array], Result], doing: str) -> Iterator[Result]:
    """`work(position, frame)` for each sample, on all cores. Ends with one error that names the unreadable images."""

    def attempt(position: int) -> Result | ImageError:
        try:
            return work(position, read_image(samples[position].image))
        except ImageError as error:
            return error

    problems = []
    for result in progress(in_parallel(attempt, range(len(samples))), doing, len(samples)):
        if isinstance(result, ImageError):
            problems.append(str(result))
        elif not problems:
            yield result
    _refuse(problems)


def _refuse(problems: Sequence[str]) -> None:
    if problems:
        more = [f"and {len(problems) - 20} more"] if len(problems) > 20 else []
        raise DataError("\n  ".join([f"{len(problems)} of the images cannot be read:", *problems[:20], *more]))


def _from_folders(root: Path) -> list[Sample]:
    folders = sorted(child for child in root.iterdir() if child.is_dir() and not child.name.startswith((".", "__")))
    return [Sample(image, names.checked(folder.name), {}) for folder in folders for image in find_images(folder)]


def _from_csv(path: Path) -> list[Sample]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8'") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    lines = text.split("\n")
    start, delimiter, header = _find_header(path, lines)
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=delimiter, skipinitialspace=True, strict=True)
    samples = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and [column_name(cell) for cell in cells] != header:
                samples.append(_sample(path.parent, header, cells))
    except (csv.Error, DataError, LabelError) as error:
        raise DataError(f"{path}, line {start + reader.line_num}: {error}") from error
    return samples


def _find_header(path: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            header = [column_name(cell) for cell in cells]
            if {"image", "label"} <= set(header):
                if twice := [name for name in ("image", "label", *KIN_COLUMNS) if header.count(name) > 1]:
                    raise DataError(f"{path}, line {number + 1}: two columns are named {twice[0]!r}")
                return number, delimiter, header
    raise DataError(f"{path}: found no header with the columns 'image' and 'label'; the file starts {lines[0][:80]!r}")


def _sample(folder: Path, header: Sequence[str], cells: Sequence[str]) -> Sample:
    if any(cells[len(header) :]):
        raise DataError("more cells than the header has; put quotes around a cell that holds the separator")
    row = dict(zip(header, cells, strict=False))
    image, label = row.pop("image", ""), row.pop("label", "")
    if not image or not label:
        raise DataError(f"no {'label' if image else 'image'} is given")
    if set(label) & set("\n\t"):
        raise DataError(f"the label {label!r} has a line break or a tab in it")
    columns = {name: cell for name, cell in row.items() if cell.casefold() not in _BLANKS}
    return Sample(folder / image.replace("\\", "/"), names.checked(label), columns)
