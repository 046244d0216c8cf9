"""Workload files, as people save them."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import cutlass_templates as ct
from cutlass_templates.spec.siblings import Siblings
from cutlass_templates.workload import reader
from cutlass_templates.workload.reader import parse_workload, read_workload
from cutlass_templates.workload.row import Row, from_fields

CLEAN = 'm,n,k,dtype,epilogue\n4096,1024,64,bf16,"acc + r[m,n]"\n16,8,8,fp16,\n'
ROWS = [
    Row(m=4096, n=1024, k=64, epilogue="acc + r[m,n]"),
    Row(m=16, n=8, k=8, dtype="fp16"),
]
AS_JSON = [
    {"m": 4096, "n": 1024, "k": 64, "epilogue": "acc + r[m,n]"},
    {"M": "16", "n": 8.0, "k": 8, "dtype": "half", "epilogue": None},
]
SEMICOLONS = "m;n;k;dtype;epilogue\n4096;1024;64;bf16;acc + r[m,n]\n16;8;8;fp16\n"

VARIANTS = {
    "clean": CLEAN,
    "semicolons": "sep=;\n" + SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "latin title": ("Größen, für 2026\n,,\n" + CLEAN).encode("cp1252"),
    "cp1252 spaces": SEMICOLONS.replace("4096", "4\N{NO-BREAK SPACE}096").encode("cp1252"),
    "utf-8 among symbols": "€\n" + SEMICOLONS.replace("4096", "4\N{NO-BREAK SPACE}096"),
    "shift-jis title": ("投影層、一覧\n" + CLEAN).encode("shift_jis"),
    "utf-32": CLEAN.encode("utf-32"),
    "upper case": CLEAN.upper(),
    "order": 'K,note,Epilogue,DType,N,M\n64,a,"acc + r[m,n]",,1024,4096\n8,b,N/A,fp16,8,16\n',
    "spaces": SEMICOLONS.replace(";", " ;\N{NO-BREAK SPACE} "),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n# a comment\n"),
    "torch's names": CLEAN.replace("bf16", "torch.bfloat16").replace("fp16", "float16"),
    "decimals": SEMICOLONS.replace("4096", "4096.0").replace("1024", "1024,00"),
    "thousands": SEMICOLONS.replace("4096", "4,096.00").replace("1024", "1.024"),
    "scientific": SEMICOLONS.replace("4096", "4.096E+03").replace("1024", "'1 024"),
    "joined": CLEAN.replace("16,8", CLEAN.partition("\n")[0] + "\n16,8"),
    "a total": "name,m,n,k,dtype,epilogue\n,"
    + CLEAN.partition("\n")[2].replace("\n", "\n,", 1)
    + "Total,4112,1032,72",
    "json lines": "// saved by hand\n" + "\n\n".join(map(json.dumps, AS_JSON)),
    "json array": json.dumps(AS_JSON, indent=2),
}


def parsed(text):
    return parse_workload(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_file_does(name):
    workload = parsed(VARIANTS[name])
    assert ([row for _, row in workload.rows], workload.errors) == (ROWS, [])


@pytest.mark.parametrize("text", ["1..8192", "1-8192", "1 to 8,192", "1:8192"])
def test_a_range_of_m(text):
    assert parsed(f"m;n;k\n{text};8;8").rows == [(2, Row(m=1, max_m=8192, n=8, k=8))]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("4.000,8,8", "m: 4.000 could be 4 or 4000"),
        ("1.43E+04,8,8", "m: 1.43e+04 may have been rounded"),
        ("4096.5,8,8", "m: '4096.5' is not a whole number"),
        ("-1,8,8", "m: '-1' is not a whole number"),
        (f"8,{2**31},8", "n: '2147483648' is not a whole number from 1 to"),
        (f"8,8,{'9' * 5000}", "k: '9999"),
        ("64..16,8,8", "runs backwards"),
        ("8,,8", "n is missing"),
        ("8,8,8,bf17", "dtype: unknown dtype 'bf17'"),
        ("8,8,8,,acc + r[m,n]", "more cells than the header"),
        ("8,8,8,,rleu(acc)", "did you mean `relu`"),
        (f"8,8,8,,{'-' * 99}acc", "nests more than 64 deep"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_row_names_its_line_and_spares_the_others(line, cause):
    workload = parsed(f"Title\n\nm,n,k,dtype,epilogue\n1,8,8\n{line}\n2,8,8\n")
    assert [(line, row.m) for line, row in workload.rows] == [(4, 1), (6, 2)]
    ((number, message),) = workload.errors
    assert number == 5
    assert cause in message


def test_an_open_quote_does_not_hide_the_rows_below():
    assert "quote is left open" in parsed('m,n,k,name\n1,8,8,"a\n2,8,8,b\n').errors[0][1]


def test_a_cell_that_nests_too_deep_spares_the_other_rows():
    depth = sys.getrecursionlimit() * 7 // 10  # Inductor raises the limit when it first compiles
    workload = parsed(f'{{"m": {"[" * depth}{"]" * depth}}}\n{json.dumps(AS_JSON[0])}')
    assert ([line for line, _ in workload.rows], len(workload.errors)) == ([2], 1)
    assert "too deep" in workload.errors[0][1]


@pytest.mark.parametrize(
    ("start", "piece", "end", "said"),
    [
        ("m,n,k\n1,8,8", ",", "\n", "1 rows, 1 distinct"),
        ("m,n,k\n1,8,8\n", ",", "", "1 rows, 1 distinct"),
        ("m;n;k\n1;8;8", ";", "x\n", "line 2: the row is longer than"),
        ("m,n,k\n", '"ab\n",', "", "line 2: the row is longer than"),
    ],
)
def test_a_huge_row_is_read_or_refused_in_little_memory(start, piece, end, said, tmp_path):
    (path := tmp_path / "work.csv").write_text(start + piece * (63 * 2**20 // len(piece)) + end)
    done = subprocess.run(
        [sys.executable, "-m", "cutlass_templates.cli.main", "warm", path, "--dry-run"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
        capture_output=True,
        text=True,
    )
    path.unlink()
    (line,) = (done.stdout + done.stderr).splitlines()
    assert said in line


def test_a_bad_json_line_spares_the_others():
    good = json.dumps(AS_JSON[0])
    workload = parsed(f'{good}\n{{"m": 1,\n{good}\n{{"m": 1, "M": 2}}\n{good}')
    assert [line for line, _ in workload.rows] == [1, 3, 5]
    assert [(line, cause[:14]) for line, cause in workload.errors] == [
        (2, "it is not JSON"),
        (4, "`m` is there t"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "header with the columns m, n and k"),
        ("rows,cols,depth\n1,2,3", "header with the columns m, n and k"),
        ("m,n,k,M\n1,2,3,4", "line 1: `m` is there twice"),
        (b"PK\3\4", "save it as CSV"),
        ("m,n,k\n" + "1,2,3\n" * 4, "more than 3 rows"),
        ("m,n,k\n" + " " * 100, "larger than"),
    ],
)
def test_a_bad_file_is_refused_whole(text, cause, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROWS", 3)
    monkeypatch.setattr(reader, "MAX_BYTES", 100)
    with pytest.raises(ct.InvalidInputError, match=cause):
        parsed(text)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"options": "cpp_wrapper=1"}, "is none of max_autotune"),
        ({"siblings": "n=16+32", "race": "inductor"}, "add up"),
        ({"packed": "0 1", "race": "inductor"}, "different outputs"),
        ({"dynamic": "m"}, "need race=inductor"),
        ({"workload_format": 4}, "later cutlass-templates"),
    ],
)
def test_recorded_columns_are_checked_too(fields, cause):
    with pytest.raises(ct.InvalidInputError, match=cause):
        from_fields({"m": 8, "n": 32, "k": 8, **fields})


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_recording_of_format_1_still_opens(suffix):
    workload = read_workload(Path(__file__).with_name(f"workload_format_1.{suffix}"))
    rows = [row for _, row in workload.rows]
    assert not workload.errors
    assert [from_fields(row.to_fields()) for row in rows] == rows
    assert [(x.race, x.stacked, x.packed, x.dynamic, x.siblings) for x in rows] == [
        ("inductor", True, (1, 2), ("m",), Siblings()),
        ("inductor", False, (), (), Siblings("n", (32, 16))),
        ("", False, (), (), Siblings()),
    ]
    assert dict(rows[0].options)["max_autotune_gemm_backends"] == "ATEN,TRITON"
    assert rows[2].problem().inputs[2].dtype.name == "fp32"
