import pytest

from dermedge_host import data
from dermedge_host.errors import DataError

CLEAN = "image,label,lesion_id\nx/a.jpg,MEL,L1\nx/b.jpg,NV,L2\nx/c.jpg,MEL,L1\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "x").mkdir()
    for name in "abcd":
        (tmp_path / "x" / f"{name}.jpg").touch()

    def load(text, encoding="utf-8"):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return data.load(tmp_path / "data.csv")

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "Study 4, spring\n,,\n" + CLEAN + ",,\n\n",
        CLEAN.replace("image,label,lesion_id", '"Image", "LABEL", Lesion ID'),
        CLEAN.replace("x/", "x\\").replace("c.jpg,MEL", "c.jpg, mel "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN + CLEAN,
    ],
)
def test_a_csv_as_people_save_it_reads_like_the_clean_one(load, text):
    assert [(s.image, s.label, s.columns) for s in load(text)] == [(s.image, s.label, s.columns) for s in load(CLEAN)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,dx\nx/a.jpg,MEL", "no header"),
        ("image,label\n", "no labelled images"),
        ("image,label,Label\nx/a.jpg,a,b", "two columns"),
        (CLEAN + "x/d.jpg,,L4", "line 5: no label"),
        (CLEAN + "x/d.jpg,MEL,in situ,L4", "line 5: more cells"),
        (CLEAN + "x/a.jpg,NV,L1", "labelled both"),
        (CLEAN + "x/gone.jpg,NV,L1", "gone.jpg: no such file"),
        (CLEAN + 'x/d.jpg,"NV,L1\n', "line"),
    ],
)
def test_a_wrong_csv_names_the_cause(load, text, cause):
    with pytest.raises(DataError, match=cause):
        load(text)


def test_another_encoding_is_refused_with_the_fix(load):
    with pytest.raises(DataError, match="UTF-8"):
        load(CLEAN, "utf-16")


def test_kin_follows_chains_of_identifiers_and_ignores_missing_ones(load):
    rows = ["x/a.jpg,A,L1,P1", "x/b.jpg,A,L2,p1", "x/c.jpg,B,L2,NA", "x/d.jpg,B,,NA"]
    for order in (rows, rows[::-1]):
        samples = load("\n".join(["image,label,lesion_id,patient_id", *order]))
        keys = {sample.image.stem: key for sample, key in zip(samples, data.kin(samples), strict=True)}
        assert keys == {"a": "lesion_id=l2", "b": "lesion_id=l2", "c": "lesion_id=l2", "d": "x/d.jpg"}


def test_a_saved_list_reads_back_and_holds_no_formula(load, tmp_path):
    samples = load('image,label\nx/a.jpg,"=1+1, b"\n')
    data.save(samples, path := tmp_path / "elsewhere" / "list.csv")
    assert '" =1+1, b"' in path.read_text()
    assert [(s.image.resolve(), s.label) for s in data.load(path)] == [(samples[0].image, "=1+1, b")]
