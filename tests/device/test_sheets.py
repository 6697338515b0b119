"""CSV files in and out, and the pathology results that come in one."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dermedge import pathology, sheets
from dermedge.errors import LabelError
from dermedge.sheets import SheetError
from pictures import CASE

CASES = [
    CASE,
    replace(CASE, number=2, examination=2, lesion="Left Arm"),
    replace(CASE, number=3, patient="other"),
    replace(CASE, number=4, lesion=None),
    replace(CASE, number=5, patient=None, lesion=None, basis="histopathology"),
]


@given(st.text("=+-@'\";, \t\na1é痣").map(str.strip))
def test_any_text_reads_back_and_is_no_formula(text):
    written = sheets.line(["key", text])
    assert sheets.read(sheets.BOM + b"a,b\n" + written, {"a", "b"}.issubset, "", [])[0].cells["b"] == text
    for delimiter in ",;\t":
        for row in csv.reader(written.decode().splitlines(keepends=True), delimiter=delimiter):
            assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)


def class_name(typed):
    if typed.upper() not in ("MEL", "NV"):
        raise LabelError(f"{typed!r} is not a class")
    return typed.upper()


def matched(text, encoding="utf-8"):
    pairs = pathology.match(pathology.read(text.encode(encoding)), iter(CASES), class_name)
    return {number: result.label for number, result in pairs}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("case,patient,lesion,label\n,mrn-4471,left arm,NV\n5,,,MEL\n", "utf-8"),
        (
            "Labor Süd\r\n\r\nCase number\tPatient ID\tDiagnosis\r\n1\tMRN-4471\tnv\r\n2\t\tnv\r\n5\tx\tmel\r\n",
            "utf-16",
        ),
        ("sep=;\rcase;label;;\r1.0;NV;;\r#2;NV\r005;MEL\r1;nv\r;;;\r", "cp1252"),
    ],
)
def test_results_go_to_a_case_or_to_every_image_of_a_lesion(text, encoding):
    assert matched(text, encoding) == {1: "NV", 2: "NV", 5: "MEL"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("9,,,NV", "no case 9"),
        ("H26-114,,,NV", "not one of this device's case numbers"),
        ("3,mrn-4471,,NV", "not of the patient"),
        ("3,,back,NV", "not of the lesion"),
        (",mrn-4471,,NV", "both the patient and the lesion"),
        (",mrn-4471,back,NV", "give the number: 4"),
        (",mrn-4471,left arm,MEL", "case 1 is 'MEL' here, and 'NV' on line 2"),
        ("5,,,NV", "already 'MEL'"),
        ("3,,,", "no label"),
        ("3,,,pending", "not a class"),
        ("3,,,NV,opinion", "not histopathology"),
    ],
)
def test_one_line_in_doubt_stops_them_all(row, cause):
    with pytest.raises(SheetError, match=f"line 3: .*{cause}"):
        matched(f"case,patient,lesion,label,basis\n1,,,NV\n{row}\n")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("case,label\n1,Névus\n".encode("cp1252"), "line 2: not UTF-8"),
        (b"PK\x03\x04", "workbook"),
        (b"", "no header"),
        (b"patient,label\na,NV\n", "no header"),
        (b"case,label\n", "no results"),
        (b"case,label,diagnosis\n1,NV,MEL\n", "differ"),
        (bytes(pathology.MAX_BYTES + 1), "larger than 4 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_names_the_cause(data, cause):
    with pytest.raises(SheetError, match=cause):
        pathology.read(data)
