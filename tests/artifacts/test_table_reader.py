"""`read_table`, on files as people and spreadsheets save them."""

import math
import subprocess
import sys

import pytest

from artisan_dagster import DataArtifact, InputError, TableWarning, read_table

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = 'id,name,dose,n\n007,Zoë,1234.5,12\n012,"Lee, A",-0.25,1500\n100,Bo,3.75,7\n'
TABLE = {
    "id": ["007", "012", "100"],
    "name": ["Zoë", "Lee, A", "Bo"],
    "dose": [1234.5, -0.25, 3.75],
    "n": [12, 1500, 7],
}
SEMICOLONS = "id;name;dose;n\n007;Zoë;1234.5;12\n012;Lee, A;-0.25;1500\n100;Bo;3.75;7\n"
SAME = {
    "clean": CLEAN.encode(),
    "semicolons": SEMICOLONS.encode(),
    "tabs": SEMICOLONS.replace(";", "\t").encode(),
    "pipes": SEMICOLONS.replace(";", "|").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n\n  \n") + ",,,\n").encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "trailing separators": CLEAN.replace("\n", ",\n").encode(),
    "spaces": SEMICOLONS.replace(";", " ; ").encode(),
    "comments": ("# Exported: today, at noon\n# By: the reader\n" + CLEAN).encode(),
    "sep line": ("sep=;\n" + SEMICOLONS).encode(),
    "code fence": f"```csv\n{CLEAN}```\n".encode(),
    "decimal commas": SEMICOLONS.replace(".", ",")
    .replace("1234", "1.234")
    .replace("1500", "1.500")
    .encode(),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("1500", '"1,500"').encode(),
    "minus sign": CLEAN.replace("-", "\u2212").encode(),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_file_reads_as_the_clean_one(content):
    assert repr(read_table(content)) == repr(TABLE)
    artifact = DataArtifact.draft(content, "a.csv")
    assert (artifact.columns, artifact.row_count) == (list(TABLE), 3)


@pytest.mark.parametrize(
    ("content", "table"),
    [
        (b"", {}),
        (b"# a note\nv\n1\n", {"v": [1]}),
        (b"# a,b\n1,2\n", {"# a": [1], "b": [2]}),
        (b"a,b\n", {"a": [], "b": []}),
        (b"v\n1.5\n2\n", {"v": [1.5, 2.0]}),
        (b"full name\nAnn Lee\n", {"full name": ["Ann Lee"]}),
        (b"#id,v\n#1,2\n", {"#id": ["#1"], "v": [2]}),
        (
            b"a,b,c\n1,,\n2,NA,NA\n3,4,x\n",
            {"a": [1, 2, 3], "b": [None, None, 4], "c": [None, "NA", "x"]},
        ),
        (b'a,b\n"x\n\n""y""",TRUE\n', {"a": ['x\n\n"y"'], "b": [True]}),
        (
            b"id,phone\n12345678901234567890,+4912345678\n",
            {"id": ["12345678901234567890"], "phone": ["+4912345678"]},
        ),
        (b"v\ninf\n1e3\n", {"v": [math.inf, 1000.0]}),
    ],
)
def test_edge_cases(content, table):
    assert repr(read_table(content)) == repr(table)


@pytest.mark.parametrize(
    ("content", "message", "table"),
    [
        (
            b"Report,,\n,,\na,b,c\n1,2,3\n",
            "line 1: 'Report' is taken for a title",
            {"a": [1], "b": [2], "c": [3]},
        ),
        (b",a\n0,x\n", "column 1 has no name", {"column_1": [0], "a": ["x"]}),
        (b"a,a,a_2\n1,2,3\n", "column 2 repeats", {"a": [1], "a_3": [2], "a_2": [3]}),
        (b"a\nmg\n1\n2\n", "line 2: 'mg' is not a number", {"a": ["mg", "1", "2"]}),
        (b"a;b\nx;1,234\n", "line 2: the comma in '1,234'", {"a": ["x"], "b": ["1,234"]}),
        (b"a,b\nx,1\nTotal,1\n", r"skip_lines=\[3\]", {"a": ["x", "Total"], "b": [1, 1]}),
        ("t;µm\n1;2°C\n".encode("cp1252"), "is not UTF-8", {"t": [1], "µm": ["2°C"]}),
    ],
)
def test_an_ambiguity_emits_a_warning(content, message, table):
    with pytest.warns(TableWarning, match=message):
        assert read_table(content) == table


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2\n3,4,5\n6,7\n", "a.csv, line 3: the row has 3 values"),
        (b"a,b\n1,2\n3\n", "line 3: the row has 1 value, .* skip_lines="),
        (b"v\n1,5\n2,5\n", "line 2: the row has 2 values"),
        (b'a,b\n1,"x\n2,y\n', "line 2: a quote is left open"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\x81", "is not .* text"),
    ],
)
def test_a_broken_file_raises(content, message):
    with pytest.raises(InputError, match=message):
        read_table(DataArtifact.draft(content, "a.csv"))


def test_options_resolve_an_ambiguity(tmp_path):
    (tmp_path / "t.csv").write_bytes("имя\nмл\n1,5\n".encode("cp1251"))
    table = read_table(tmp_path / "t.csv", encoding="cp1251", delimiter=";", skip_lines=[2])
    assert table == {"имя": [1.5]}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b'  a   b\n  1   "x y"\n22 z \n', {"delimiter": " "}),
        ('a§b\n1§"x y"\n22§z\n'.encode(), {"delimiter": "§"}),
        (b'a,b\r"open\r1,x y\r3\r22,z', {"skip_lines": [2, 4]}),
        ("a,b\n1,x y\n22,z\n".encode("utf-32"), {"encoding": "utf-32"}),
    ],
)
def test_explicit_options_are_applied(content, options):
    assert read_table(content, **options) == {"a": [1, 22], "b": ["x y", "z"]}


@pytest.mark.parametrize("delimiter", ["::", '"', "\n"])
def test_an_invalid_delimiter_raises(delimiter):
    with pytest.raises(InputError, match="delimiter must be one character"):
        read_table(b"a\n1\n", delimiter=delimiter)


def test_reading_csv_imports_neither_polars_nor_arrow():
    script = """if True:
        import sys
        from artisan_dagster import read_table
        assert "numpy" not in sys.modules
        assert read_table("a;b\\né;1\\n".encode()) == {"a": ["é"], "b": [1]}
        assert not {"polars", "pyarrow"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)
