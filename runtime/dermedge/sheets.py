"""CSV files, as people and spreadsheets save them, and as a spreadsheet can safely open them.

Any of four separators will do, and title rows, empty rows and repeated headers are passed over. Text in a legacy code
page is refused, since nothing in such a file says which one it is.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dermedge import names
from dermedge.errors import DermedgeError

MAX_TITLE_ROWS = 50
MAX_LISTED = 20
BOM = b"\xef\xbb\xbf"  # without it, Excel reads UTF-8 in the local code page

_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
# Where a formula could begin: a spreadsheet in much of Europe splits at semicolons, whatever the file uses.
_START, _FORMULA = r"(?<![^;\t\r\n])", r"""(?=['" ]*[=+\-@])"""


class SheetError(DermedgeError):
    """A CSV file cannot be used as it is."""


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by `column_name`, with a key for each column of the header


def column_name(text: str) -> str:
    return names.identity(text).replace(" ", "_").replace("-", "_")


def is_blank(cell: str) -> bool:
    """Whether this is how tools and people write a missing value."""
    return cell.casefold() in _BLANKS


def read(data: bytes, is_header: Callable[[set[str]], bool], wanted: str, used: Iterable[str]) -> list[Row]:
    """The rows below the first line whose column names satisfy `is_header`. No `used` name may stand there twice."""
    lines = io.StringIO(_text(data), newline=None).readlines()
    start, delimiter, header = _find_header(lines, is_header, wanted)
    if twice := [name for name in used if header.count(name) > 1]:
        raise SheetError(f"line {start + 1}: two columns are named {twice[0]!r}")
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], start + 2
    try:
        for row in reader:
            cells = [re.sub(f"{_START}'{_FORMULA}", "", cell.strip()) for cell in row]
            if any(cells[len(header) :]):
                raise csv.Error("more cells than the header has; put quotes around a cell that holds the separator")
            cells = (cells + [""] * len(header))[: len(header)]
            if any(cells) and not all(column_name(cell) == name for cell, name in zip(cells, header, strict=True)):
                rows.append(Row(line, {name: cell for name, cell in zip(header, cells, strict=True) if name}))
            line = start + 2 + reader.line_num
    except csv.Error as error:
        raise SheetError(f"line {line}: {error}") from error
    return rows


def line(cells: Iterable[object]) -> bytes:
    """One row. An apostrophe keeps a spreadsheet from taking text for a formula; `read` takes it off again."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow("" if cell is None else re.sub(_START + _FORMULA, "'", str(cell)) for cell in cells)
    return buffer.getvalue().encode()


def listing(heading: str, problems: Sequence[str]) -> str:
    more = [f"and {len(problems) - MAX_LISTED} more"] if len(problems) > MAX_LISTED else []
    return "\n  ".join([f"{heading}:", *problems[:MAX_LISTED], *more])


def _text(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SheetError("this is a workbook or an archive, not a CSV; save it as 'CSV UTF-8'")
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8 or, as Excel's "Unicode text" is, UTF-16
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise SheetError(f"line {number}: not UTF-8 text; save the file as 'CSV UTF-8'") from None


def _find_header(
    lines: Sequence[str], is_header: Callable[[set[str]], bool], wanted: str
) -> tuple[int, str, list[str]]:
    for number, text in enumerate(lines[:MAX_TITLE_ROWS]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([text[:10_000].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(set(header := [column_name(cell) for cell in cells])):
                return number, delimiter, header
    raise SheetError(f"found no header with {wanted}; the file starts {''.join(lines[:1]).strip()[:80]!r}")
