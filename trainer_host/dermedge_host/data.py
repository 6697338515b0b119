"""Data sets: a folder with one subfolder a class, a CSV with `image` and `label` columns, or an official label file."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from dermedge import names, sheets
from dermedge.arrays import Array
from dermedge.bundle.manifest import digest
from dermedge.errors import ImageError, LabelError
from dermedge.files import write_atomically
from dermedge.inference.classifier import in_parallel
from dermedge.inference.images import find_images, is_image_name, read_file, read_image
from dermedge.learning.groups import link
from dermedge.sheets import Row, SheetError
from dermedge.sheets import column_name as column_name
from dermedge_host import official
from dermedge_host.errors import DataError
from dermedge_host.progress import progress

log = logging.getLogger(__name__)

Result = TypeVar("Result")

KIN_COLUMNS = ("patient_id", "group", "lesion_id")  # widest first
_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")


@dataclass(frozen=True)
class Sample:
    image: Path
    label: str
    columns: dict[str, str]  # the other cells of its row, by column name
    copied: bool = False  # the data set has the same bytes under another name

    @cached_property
    def sha256(self) -> str:
        try:
            return digest(read_file(self.image))
        except ImageError as error:
            raise DataError(f"{self.image}: {error}") from error


def load(path: Path) -> list[Sample]:
    samples = _from_folder(path) if path.is_dir() else _from_csv(path)
    if not samples:
        raise DataError(f"{path}: no labelled images; give a folder with one subfolder a class, or a CSV with rows")
    classes = names.distinct(label for label, _ in Counter(sample.label for sample in samples).most_common())
    if len(classes) > names.MAX_CLASSES:
        raise DataError(f"{path}: {len(classes)} classes, and at most {names.MAX_CLASSES} are allowed")
    unique: dict[Path, Sample] = {}
    for sample, position in zip(samples, names.positions((s.label for s in samples), classes), strict=True):
        first = unique.setdefault(sample.image, replace(sample, label=classes[position]))
        if first.label != classes[position]:
            raise DataError(f"{path}: {sample.image} is labelled both {first.label!r} and {sample.label!r}")
        if identifiers(first.columns) != identifiers(sample.columns):
            raise DataError(f"{path}: {sample.image} is listed twice, with different lesions, patients or groups")
    _refuse([f"{image}: {problem}" for image in unique if (problem := _absence(image))])
    return _settle_copies(path, list(unique.values()))


def save(samples: Sequence[Sample], path: Path, hashes: bool = False) -> None:
    """Write a CSV that `load` reads back, wherever the images lie."""
    rows = [sample.columns | ({"sha256": sample.sha256} if hashes else {}) for sample in samples]
    others, folder = list(dict.fromkeys(name for row in rows for name in row)), path.parent.resolve()
    lines = [
        sheets.line([os.path.relpath(sample.image.resolve(), folder), sample.label, *map(row.get, others)])
        for sample, row in zip(samples, rows, strict=True)
    ]
    write_atomically(path, b"".join([sheets.line(["image", "label", *others]), *lines]))


def identifiers(columns: dict[str, str]) -> list[str]:
    return [f"{name}={names.identity(columns[name])}" for name in KIN_COLUMNS if columns.get(name)]


def kin(samples: Sequence[Sample]) -> list[str]:
    """A key for each sample, shared by all that have a patient, group, lesion or image in common, and by no others."""
    keys = [identifiers(s.columns) + ([f"sha256={s.sha256}"] if s.copied else []) for s in samples]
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


def _absence(image: Path) -> str | None:
    if image.is_file():
        return None if image.stat().st_size else "the file is empty"
    return (
        "no such file" if image.suffix else "no image of this name in the folder or below it; unpack the images there"
    )


def _refuse(problems: Sequence[str]) -> None:
    if problems:
        raise DataError(sheets.listing(f"{len(problems)} of the images cannot be read", problems))


def _settle_copies(path: Path, samples: Sequence[Sample]) -> list[Sample]:
    """Mark the images that are there twice, and drop those whose labels disagree: either label may be the wrong one."""
    by_size, by_hash = defaultdict(list), defaultdict(list)
    for sample in samples:
        by_size[sample.image.stat().st_size].append(sample)
    for sample in (sample for alike in by_size.values() if len(alike) > 1 for sample in alike):
        by_hash[sample.sha256].append(sample)
    copies = [same for same in by_hash.values() if len(same) > 1]
    agreed = [same for same in copies if len({sample.label for sample in same}) == 1]
    disputed = [same for same in copies if len({sample.label for sample in same}) > 1]
    for sets, fate in ((agreed, "stay on one side of every split"), (disputed, "are left out, as their labels differ")):
        if sets:
            lines = [" = ".join(f"{sample.image} ({sample.label})" for sample in same) for same in sets]
            log.warning(sheets.listing(f"{path}: these duplicate images {fate}", lines))
    copied, dropped = ({sample.image for same in sets for sample in same} for sets in (agreed, disputed))
    if len(dropped) == len(samples):
        raise DataError(f"{path}: every image is there twice, under different labels")
    return [replace(s, copied=True) if s.image in copied else s for s in samples if s.image not in dropped]


def _from_folder(root: Path) -> list[Sample]:
    children = sorted(child for child in root.iterdir() if not child.name.startswith((".", "__", "@", "$")))
    folders = [child for child in children if child.is_dir()]
    if any(official.IMAGE_FOLDER.fullmatch(folder.name) for folder in folders):
        lists = [child for child in children if official.LABEL_FILE.fullmatch(child.name)]
    elif [folder.name for folder in folders] == ["images"]:
        lists = [child for child in children if child.suffix.lower() == ".csv"]
    elif folders and all(folder.name.lower() in _SPLITS for folder in folders):
        raise DataError(f"{root}: its subfolders are splits, not classes; give one of them")
    else:
        if loose := [child.name for child in children if is_image_name(child.name) and child not in folders]:
            log.warning(sheets.listing(f"{root}: these images are in no class's folder, and are left out", loose))
        return [Sample(image, names.checked(folder.name), {}) for folder in folders for image in find_images(folder)]
    if len(lists) != 1:
        found = f": {' or '.join(child.name for child in lists)}" if lists else ""
        raise DataError(f"{root}: its subfolders are not classes; give the label file instead{found}")
    return _from_csv(lists[0])


def _from_csv(path: Path) -> list[Sample]:
    try:
        locate = _locator(path.parent)
        return [_sample(row, locate) for row in _rows(path)]
    except SheetError as error:
        raise DataError(f"{path}: {error}") from error
    except OSError as error:
        raise DataError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _rows(path: Path) -> list[Row]:
    is_plain = {"image", "label"}.issubset
    rows = sheets.read(
        path.read_bytes(),
        lambda columns: is_plain(columns) or official.is_ham10000(columns) or official.is_one_hot(columns),
        "the columns 'image' and 'label', nor that of ISIC's ground truth or HAM10000's metadata",
        ["image", "label", "image_id", "dx", *KIN_COLUMNS, *official.CODES],
    )
    if not rows or is_plain(columns := set(rows[0].cells)):
        return _with_short_headers(rows)
    if official.is_ham10000(columns):
        return list(map(official.from_ham10000, rows))
    return official.with_metadata(list(map(official.from_one_hot, rows)), path)


def _with_short_headers(rows: list[Row]) -> list[Row]:
    """`patient`, or else `lesion`, stands for a missing identifier; but `lesion` may also name a site or a kind."""
    if not rows or (columns := rows[0].cells.keys()) & KIN_COLUMNS:
        return rows
    pairs = {(row.cells.get("lesion"), names.identity(row.cells["label"])) for row in rows if row.cells.get("lesion")}
    are_lesions = len(pairs) == len({lesion for lesion, _ in pairs}) > len({label for _, label in pairs})
    short = "patient" if "patient" in columns else "lesion" if are_lesions else None
    return [Row(row.line, row.cells | {f"{short}_id": row.cells[short]}) for row in rows] if short else rows


def _sample(row: Row, locate: Callable[[str], Path]) -> Sample:
    cells = dict(row.cells)
    image, label = cells.pop("image"), cells.pop("label")
    try:
        if not image or not label:
            raise DataError(f"no {'label' if image else 'image'} is given")
        if set(label) & set("\n\t"):
            raise DataError(f"the label {label!r} has a line break or a tab in it")
        columns = {name: cell for name, cell in cells.items() if not sheets.is_blank(cell)}
        return Sample(locate(image), names.checked(label), columns)
    except (DataError, LabelError) as error:
        raise SheetError(f"line {row.line}: {error}") from error


def _locator(folder: Path) -> Callable[[str], Path]:
    """From an `image` cell to its file. A bare name with no ending, as official lists have, is sought in subfolders."""

    @cache
    def by_stem() -> dict[str, list[Path]]:
        found = defaultdict(list)
        for image in find_images(folder):
            found[image.stem].append(image)
        return found

    def locate(cell: str) -> Path:
        path = folder / cell.replace("\\", "/")
        if set(cell) & set("./\\") or path.is_file():
            return path
        found = by_stem().get(cell, [path])
        found = [image for image in found if official.IMAGE_FOLDER.fullmatch(image.parent.name)] or found
        if len(found) > 1 and len({image.read_bytes() for image in found}) > 1:
            raise DataError(f"{cell} could be {' or '.join(map(str, found))}; move one of them away")
        return found[0]

    return locate
