import random

import pytest

from gruserve.errors import Refusal
from gruserve.scoring.header import Wanted
from gruserve.scoring.lines import TextFile
from gruserve.scoring.table import Reading, Table

CLEAN = "wind speed,température,pressure\n1.5,-0.25,1013\n2,30.125,990.5\n"
VALUES = [[1.5, -0.25, 1013], [2, 30.125, 990.5]]
NAMED, UNNAMED = Wanted(3, ["wind speed", "température", "pressure"]), Wanted(3)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.splitlines()),
    "stated delimiter": "sep=;\n" + GERMAN,
    "thousands": CLEAN.replace("1013", '"1,013"'),
    "spaced thousands": GERMAN.replace("1013", "1\u202f013,0"),
    "typeset minus": CLEAN.replace("-", "−"),
    "full-width digits": CLEAN.replace("1.5", "１．５"),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "bare utf-16": CLEAN.encode("utf-16-be"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper().replace(" ", "_"),
    "decomposed": CLEAN.replace("é", "e\u0301"),
    "padded": CLEAN.replace(",", " , "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "title": 'Roof, 5" gauge\nMay 2020;\n\n' + CLEAN,
    "padded title": "Readings;;\n;;\n" + GERMAN,
    "pandas index": ",wind speed,température,pressure\n0,1.5,-0.25,1013\n1,2,30.125,990.5\n",
    "dates": "day,wind speed,température,pressure\n2020-05-01,1.5,-0.25,1013\n2020-05-02,2,30.125,990.5\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content, wanted=NAMED, encoding=None, **dialect):
        (tmp_path / "f").write_bytes(content if isinstance(content, bytes) else content.encode())
        file = TextFile(tmp_path / "f", "f.csv", encoding)
        kinds = ["text" if wanted.text else "number"] * wanted.count
        table = Table(file, kinds, wanted.names, Reading(keep=wanted.copied, **dialect))
        return [record.values for record in table.records()]

    return read


@pytest.mark.parametrize("wanted", [NAMED, UNNAMED], ids=["named", "unnamed"])
@pytest.mark.parametrize("form", SAME)
def test_another_way_of_saving_gives_the_clean_files_values(read, form, wanted):
    assert read(SAME[form], wanted) == VALUES


DOUBTFUL = [
    ("a;b;c\n1;2;3\n1;2,345;3\n", UNNAMED, "line 3: '2,345' in column 'b' may be a fraction .* --decimal"),
    (GERMAN.replace("1013", "1.013"), NAMED, "line 2: '1.013' .* may be a fraction"),
    (GERMAN + "1;2.5;3\n", NAMED, "line 4: '2.5' .* decimal comma"),
    (CLEAN.replace(".", ","), NAMED, "line 2: the row has 5 cells, not 3"),
    (CLEAN + "1,2\n", NAMED, "line 4: the row has 2 cells"),
    (CLEAN + "1,,3\n", NAMED, "line 4: column 'température' is empty"),
    (CLEAN + "1,NaN,3\n", NAMED, "line 4: 'NaN' .* not a number"),
    (CLEAN + "1,1_0,3\n", NAMED, "line 4: '1_0' .* not a number"),
    (CLEAN + '1,"2,3\n4,5,6\n', NAMED, "line 4: its quotes do not pair up"),
    (
        CLEAN.replace("pressure", "presure"),
        NAMED,
        "line 1: there is no column 'pressure'; the closest is 'presure'",
    ),
    (CLEAN.replace("pressure", "pressure,pressure"), NAMED, "line 1: columns 3 and 4 are both"),
    (SAME["dates"] + "Total,3.5,29.875,2003.5\n", NAMED, "line 4: the last row is a total"),
    ("site,400,500,600\nN,4,5,6\n", UNNAMED, "line 1: this may be a header or data"),
    ("1,2,3\n", NAMED, "line 1: expected a header .* --header-line 0"),
    ("0,1,2\n4,5,6\n", UNNAMED, "line 1: this may be a header or data"),
    ("a,b,c\n1,,3\n4,5,6\n", UNNAMED, "line 2"),
    ("a,b,c\nNA,NA,NA\n4,5,6\n", UNNAMED, "line 2"),
    ("1,,3\n4,5,6\n", UNNAMED, "line 1"),
    ("NA,NA,NA\n4,5,6\n", UNNAMED, "line 1"),
    ("a\nNA\n4\n", Wanted(1), "line 2"),
    ("1,2\n2,7\n", Wanted(1), "line 1"),
    ("a,b,c,d\n1,2,3,4\n", UNNAMED, "line 1: 4 columns could go to the model, which takes 3"),
    (CLEAN.splitlines()[0], NAMED, "no rows of data"),
    ("", NAMED, "no rows"),
    (b"PK\x03\x04", NAMED, "workbook"),
]


@pytest.mark.parametrize(("content", "wanted", "message"), DOUBTFUL)
def test_a_doubtful_file_is_refused_with_the_line_and_the_cause(read, content, wanted, message):
    with pytest.raises(Refusal, match=message):
        read(content, wanted)


def test_a_flag_settles_each_doubt(read):
    assert read("a;b;c\n1;2,345;3\n", UNNAMED, decimal=",") == [[1, 2.345, 3]]
    assert read("a;b;c\n1;2,345;3\n", UNNAMED, decimal=".") == [[1, 2345, 3]]
    assert read("0,1,2\n4,5,6\n", UNNAMED, header_line=1) == [[4, 5, 6]]
    assert read("0,1,2\n4,5,6\n", NAMED, header_line=0) == [[0, 1, 2], [4, 5, 6]]
    assert read("text\nдождь\n".encode("cp1251"), Wanted(1, text=True), "cp1251") == [["дождь"]]


def test_a_later_row_may_show_the_decimal_mark(read):
    assert read("a;b;c\n1;2,345;3\n1;2,5;3\n", UNNAMED) == [[1, 2.345, 3], [1, 2.5, 3]]


@pytest.mark.parametrize("wanted", [Wanted(1), Wanted(1, ["level"])])
def test_one_column_may_have_decimal_commas_and_a_title(read, wanted):
    assert read("The river\n\nlevel\n1,5\n2,25\n", wanted) == [[1.5], [2.25]]


def test_text_keeps_its_commas_and_line_breaks(read):
    wanted = Wanted(1, text=True)
    assert read('id;Text\n1;good, film\n2;"bad\n""film"""\n', wanted) == [["good, film"], ['bad\n"film"']]
    assert read("good, film\nbad; film\n", wanted, header_line=0) == [["good, film"], ["bad; film"]]


@pytest.mark.parametrize("wanted", [NAMED, UNNAMED, Wanted(1, copied=["pressure"]), Wanted(1, text=True)])
def test_a_scrambled_file_gives_values_or_a_refusal(read, wanted):
    chance, sources = random.Random(0), [form.encode() for form in SAME.values() if isinstance(form, str)]
    for _ in range(150):
        data = bytearray(chance.choice(sources))
        for _ in range(chance.randrange(4)):
            data[chance.randrange(len(data))] = chance.choice(b',;\t"\n\r.0e-\0\xff ')
        try:
            rows = read(bytes(data), wanted, header_line=chance.choice([None, None, 0, 1, 3]))
        except Refusal as refusal:
            assert "f.csv" in str(refusal) or "--header-line" in str(refusal)
        else:
            assert {len(row) for row in rows} == {wanted.count}
