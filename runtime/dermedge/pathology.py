"""Pathology results that come later, as a CSV. A result goes to a case only if nothing else could be meant."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dermedge import names, sheets
from dermedge.errors import LabelError
from dermedge.sheets import SheetError
from dermedge.store.case import Case

MAX_BYTES = 4 * 2**20

_COLUMNS = {
    "case": ("case", "case_number"),
    "patient": ("patient", "patient_id"),
    "lesion": ("lesion", "lesion_id"),
    "label": ("label", "diagnosis"),
    "labeller": ("labeller", "pathologist"),
}


class Result(NamedTuple):
    line: int
    case: int | None
    patient: str | None
    lesion: str | None
    label: str
    labeller: str | None


class _Known(NamedTuple):
    patient: str
    lesion: str
    proven: str | None  # its label, if that is already from histopathology


def read(data: bytes) -> list[Result]:
    if len(data) > MAX_BYTES:
        raise SheetError(f"the file is larger than {MAX_BYTES // 2**20} MB; split it")

    def is_header(columns: set[str]) -> bool:
        has = {field for field, spellings in _COLUMNS.items() if columns.intersection(spellings)}
        return {"label", "case"} <= has or {"label", "patient", "lesion"} <= has

    used = [name for spellings in _COLUMNS.values() for name in spellings]
    results, problems = [], []
    for row in sheets.read(data, is_header, "'label' and either 'case', or 'patient' and 'lesion'", used):
        try:
            results.append(_result(row))
        except LabelError as error:
            problems.append(f"line {row.line}: {error}")
    _refuse(problems)
    if not results:
        raise SheetError("the file has no results below its header")
    return results


def match(
    results: Sequence[Result], cases: Iterable[Case], class_name: Callable[[str], str]
) -> list[tuple[int, Result]]:
    """Each case with its result, whose label is now a class's name. Any line in doubt stops them all."""
    known: dict[int, _Known] = {}
    lesions: dict[tuple[str, str], list[int]] = defaultdict(list)
    for case in cases:
        known[case.number] = own = _Known(*_references(case), case.label if case.basis == "histopathology" else None)
        lesions[own.patient, own.lesion].append(case.number)
    matched: dict[int, Result] = {}
    problems = []
    for result in results:
        try:
            result = result._replace(label=class_name(result.label))
            for number in _cases_of(result, known, lesions):
                if (first := matched.setdefault(number, result)).label != result.label:
                    raise LabelError(
                        f"case {number} is {result.label!r} here, and {first.label!r} on line {first.line}"
                    )
                if (proven := known[number].proven) and class_name(proven) != result.label:
                    raise LabelError(f"case {number} is already {proven!r} by histopathology; correct that on its own")
        except LabelError as error:
            problems.append(f"line {result.line}: {error}")
    _refuse(problems)
    return sorted(matched.items())


def _result(row: sheets.Row) -> Result:
    cells = {}
    for field, spellings in _COLUMNS.items():
        given = [row.cells[name] for name in spellings if not sheets.is_blank(row.cells.get(name, ""))]
        if len(names.distinct(given)) > 1:
            raise LabelError(f"the columns {' and '.join(map(repr, spellings))} differ; remove one of them")
        if given:
            cells[field] = names.checked(given[0], f"the {field}")
    if "label" not in cells:
        raise LabelError("no label is given; leave out results that are still to come")
    if names.identity(basis := row.cells.get("basis") or "histopathology") != "histopathology":
        raise LabelError(f"its basis is {basis!r}, not histopathology")
    number = re.fullmatch(r"#?(\d{1,18})(\.0)?", cells.get("case", ""))
    if "case" in cells and not number:
        raise LabelError(f"{cells['case']!r} is not one of this device's case numbers")
    if not number and not {"patient", "lesion"} <= cells.keys():
        raise LabelError("give a case number, or both the patient and the lesion")
    case = int(number[1]) if number else None
    return Result(row.line, case, cells.get("patient"), cells.get("lesion"), cells["label"], cells.get("labeller"))


def _cases_of(result: Result, known: dict[int, _Known], lesions: dict[tuple[str, str], list[int]]) -> list[int]:
    patient, lesion = _references(result)
    if result.case is not None:
        if not (own := known.get(result.case)):
            raise LabelError(f"there is no case {result.case}")
        for what, given, stored in (("patient", patient, own.patient), ("lesion", lesion, own.lesion)):
            if given and stored and given != stored:
                raise LabelError(f"case {result.case} is not of the {what} {getattr(result, what)!r}")
        return [result.case]
    if numbers := lesions.get((patient, lesion)):
        return numbers
    unnamed = ", ".join(map(str, sorted(lesions.get((patient, ""), []))))
    hint = f"; these cases of the patient name no lesion, so give the number: {unnamed}" if unnamed else ""
    raise LabelError(f"no case is of the patient {result.patient!r} and the lesion {result.lesion!r}{hint}")


def _references(of: Case | Result) -> tuple[str, str]:
    return names.identity(of.patient or ""), names.identity(of.lesion or "")


def _refuse(problems: Sequence[str]) -> None:
    if problems:
        raise SheetError(sheets.listing("nothing was imported, because of these lines", problems))
