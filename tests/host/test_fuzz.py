"""Properties of our parsers: each gives a sound result or one of our own errors, and no other.

The inputs are the same in every run. `--fuzz-seconds S` draws new ones, for that long a test.
"""

import ast
import contextlib
import hashlib
import io
import itertools
import json
import math
import random
import re
import shutil
import time
import zipfile
from pathlib import Path

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import cutlass_templates as ct
from cutlass_templates.build import bundle
from cutlass_templates.codegen.families.registry import FAMILIES
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.spec.epilogue.expression import parse, unparse
from cutlass_templates.spec.epilogue.functions import FUNCTIONS
from cutlass_templates.warm import plan, upkeep
from cutlass_templates.workload.reader import parse_workload
from cutlass_templates.workload.row import COLUMNS, FORMAT_COLUMN, from_fields
from tests.host.helpers import snapshot
from tests.host.stand_in import StandIn
from tests.host.stores import H100, STORES, stand_in_for_the_gpu, template_of

HERE = Path(__file__).parent


@pytest.fixture
def fuzz(request, capsys):
    """Runs a check, which returns whether its input was accepted, on draws from a strategy."""
    seconds = request.config.getoption("--fuzz-seconds")

    def run(strategy, check, examples):
        verdicts, end = [], time.monotonic() + seconds

        @hypothesis.settings(
            max_examples=examples,
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(strategy)
        def holds(value):
            verdicts.append(bool(check(value)))

        hypothesis.seed(0)(holds)()
        while time.monotonic() < end:
            hypothesis.seed(random.SystemRandom().getrandbits(32))(holds)()
        assert 0 < sum(verdicts) < len(verdicts), "the draws must reach both outcomes"
        if seconds:
            with capsys.disabled():
                print(f"\n{request.node.name}: {len(verdicts)} inputs, {sum(verdicts)} accepted")

    return run


def spliced(whole, pieces):
    """The text or bytes, with up to three short stretches replaced."""

    def apply(edits):
        result = whole
        for at, length, piece in edits:
            result = result[:at] + piece + result[at + length :]
        return result

    edit = st.tuples(st.integers(0, len(whole)), st.sampled_from([1, 0, 2, 4, 40]), pieces)
    return st.lists(edit, min_size=1, max_size=3).map(apply)


HOSTILE = ["{{ 7 * 7 }}", "{% raw %}", "*/ int x; /*", "'); import os #", "../x", "\ud800", "\0"]
SCALARS = st.sampled_from(
    [
        *(None, True, False, 0, 1, 2, -1, 16, 128, 2**31, 10**400, 0.5, -1.0, math.inf, math.nan),
        *("", "m", "bf16", "e4m3", "rr", "acc", "acc, acc", "dsl", "collective", *HOSTILE),
    ]
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.just("m"), SCALARS)


@st.composite
def altered(draw, original):
    """A JSON value with one or two of its parts replaced or removed."""

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    result = json.loads(json.dumps(original))
    for _ in range(draw(st.integers(1, 2))):
        every = list(places(result))
        parent, key = every[draw(st.integers(0, len(every) - 1))]
        if draw(st.integers(0, 4)) == 4:
            del parent[key]
        else:
            parent[key] = draw(VALUES)
    return result


NAMES = ["x", "t0", "relu", "in_x", "params", "class_", "asm", "_", "__x__", "out0", "\uff49f"]
LEAVES = st.sampled_from(
    [
        *("acc", "acc", "acc", "gate", "up", "y", "0", "-0.0", "2", "0.5", "1e305", "1e-320"),
        *("inf", "nan", "True", "9" * 400, *NAMES),
        *(f"{name}[{kind}]" for name, kind in zip(NAMES, itertools.cycle(["n", "m", "m,n"]))),
    ]
)
OPERATORS = st.sampled_from([*"+-*/<>&|^", "**", "==", "<=", "!=", "%"])
TERMS = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds("({} {} {})".format, inner, OPERATORS, inner)
        | st.builds("{}{}".format, st.sampled_from("-~+"), inner)
        | st.builds("{}({})".format, st.sampled_from(sorted(FUNCTIONS)), inner)
        | st.builds("{}({}, {}, {})".format, st.sampled_from(["where", "clamp"]), *[inner] * 3)
    ),
    max_leaves=5,
)
FORMS = st.sampled_from(["acc + {}", "y = {}; acc * y, {}", "gate * up - {}", "{}"])
WELL_FORMED = st.builds(str.format, FORMS, TERMS, TERMS)
TOKENS = st.sampled_from([*"+-*/()[],;=<&~ #\n\\", "acc", "[n]", "1e999", "where", *HOSTILE])
EPILOGUES = WELL_FORMED | WELL_FORMED.flatmap(lambda x: spliced(x, TOKENS)) | st.text(max_size=12)


def test_an_epilogue_reads_back_as_itself(fuzz):
    def check(case):
        text, is_wide = case
        try:
            graph = parse(text, is_wide)
        except ct.InvalidInputError:
            return False
        assert parse(unparse(graph), is_wide) == graph
        return True

    fuzz(st.tuples(EPILOGUES, st.booleans()), check, 400)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_graph_of_an_epilogue_reaches_the_source(fuzz, family):
    def source(text):
        return template_of(family, ct.GemmProblem(64, 64, 64, epilogue=text))

    def check(text):
        try:
            template = source(text)
            config = template.configs()[0]
        except (ct.InvalidInputError, ct.CantImplementError):
            return False
        rendered = template.render(config)
        assert rendered.isascii()
        assert rendered == source(unparse(template.problem.graph)).render(config)
        if family == "dsl":
            ast.parse(rendered)
        return True

    comments = st.builds("{} # {}".format, WELL_FORMED, st.sampled_from(HOSTILE))
    fuzz(comments | EPILOGUES, check, 12)


CELLS = st.sampled_from(
    [
        *("", "8", "16", "32", "1..40", "0", "4,096", "1e3", "4.096E+03", "\u0663", "\xb2", "1 2"),
        *("bmm", "grouped", "sparse", "fp64", "int8", "tf32", "bool", "e4m3 e5m2 fast", "true"),
        *("e4m3 1x128", "rr@2", "cr@1", "gate * up", "acc, acc", "acc + x[n]", "x=fp64", "m n"),
        *("inductor", "cublas", "max_autotune=1", "n=16+16", "m=16+16", "0 1", *HOSTILE),
    ]
)
FIELDS = st.dictionaries(st.sampled_from([*COLUMNS, FORMAT_COLUMN]), CELLS | VALUES, max_size=2)


def test_a_workload_file_gives_rows_that_read_back_or_errors_with_lines(fuzz):
    pieces = st.sampled_from([*COLUMNS, *'",;\t\n\r{}[]:=+-.0189 ', "m,n,k\n", "\ufeff", "null"])
    files = [(HERE / f"workload_format_1.{x}").read_text() for x in ("csv", "jsonl")]
    texts = st.one_of(*(spliced(each, pieces | CELLS) for each in files))
    texts |= st.lists(pieces, max_size=40).map("".join)
    encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])

    def check(data):
        try:
            workload = parse_workload(data)
        except ct.InvalidInputError:
            return False
        assert all(from_fields(row.to_fields()) == row for _, row in workload.rows)
        assert all(line >= 1 and cause for line, cause in workload.errors)
        return workload.rows

    fuzz(
        st.builds(str.encode, texts, encodings, st.just("surrogatepass")) | st.binary(), check, 300
    )


def test_a_row_is_planned_or_refused(fuzz, fake_nvcc):
    recorded = [*map(json.loads, (HERE / "workload_format_1.jsonl").read_text().splitlines())]
    rows = st.sampled_from([{"m": 32, "n": 32, "k": 32}, *recorded])

    def check(fields):
        with contextlib.suppress(ct.InvalidInputError, ct.CantImplementError):
            return [x.configs for x in plan.tunings(from_fields(fields), H100, 1)]

    fuzz(st.builds(dict.__or__, rows, FIELDS), check, 100)


@pytest.mark.parametrize(
    "name", [x for x in STORES if x not in ("dsl-binary", "collective-binary")]
)
def test_no_record_breaks_its_store_or_the_cache_commands(fuzz, name, fake_dsl, monkeypatch):
    stand_in_for_the_gpu(monkeypatch)
    store = STORES[name]
    expected, path = store.use(), store.record()
    root = next(x for x in path.parents if x.name in ("winners", "binaries")).parent
    whole = path.read_bytes()

    def check(data):
        path.write_bytes(data)
        "".join([*upkeep.listing(root), *(faults := list(upkeep.faults()))]).encode()
        upkeep.prune(math.inf, None)
        bundle.pack(bundle.worth_shipping(), packed := io.BytesIO())
        bundle.unpack(packed)
        found = store.use()
        assert found == expected or not name.endswith("binary")
        return not faults

    as_json = altered(json.loads(whole)).map(lambda x: json.dumps(x).encode())
    fuzz(as_json | spliced(whole, st.binary(max_size=2)), check, 25)


def test_a_spec_gives_its_kernels_or_our_own_error(fuzz, monkeypatch):
    StandIn(monkeypatch)
    specs = (HERE / "spec_format_1.txt").read_text().splitlines()

    def check(spec):
        try:
            routes = dispatch.programs_of.__wrapped__(spec, torch.device("cpu"))
        except ct.CutlassTemplatesError:
            return False
        assert str(dispatch.task_of(spec))
        assert any(max_m >= 2**31 for max_m, _ in routes)
        return True

    changed = (altered(json.loads(x.replace("'", '"'))).map(json.dumps) for x in specs)
    fuzz(st.one_of(*changed, spliced(specs[0], TOKENS)), check, 150)


def zipped(files, method=zipfile.ZIP_STORED):
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    with zipfile.ZipFile(result := io.BytesIO(), "w", method) as archive:
        manifest = {"manifest.json": json.dumps({"format": 1, "sha256": hashes})}
        for name, data in (manifest | files).items():
            archive.writestr(name, data)
    return result.getvalue()


def test_a_bundle_is_refused_whole_or_adds_only_sound_entries(fuzz, tmp_path, cache_dir):
    with zipfile.ZipFile(HERE / "bundle_format_1.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(files.pop("manifest.json"))
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    noise = st.binary(min_size=1, max_size=1) | st.just(b"\xff" * 4)
    steps = st.sampled_from(["../", "/", "\\", "\n", ".", "a", "", "locks/"])

    def with_file(name, contents):
        return contents.map(lambda data: zipped(files | {name: data}))

    def as_bytes(value):
        return altered(value).map(lambda x: json.dumps(x).encode())

    bundles = st.one_of(
        st.sampled_from([zipped(files, x) for x in methods]).flatmap(lambda x: spliced(x, noise)),
        st.sampled_from(sorted(files)).flatmap(
            lambda name: spliced(name, steps).map(lambda x: zipped(files | {x or ".": files[name]}))
        ),
        st.sampled_from([x for x in files if x.endswith("json")]).flatmap(
            lambda name: with_file(name, as_bytes(json.loads(files[name])))
        ),
        with_file("manifest.json", as_bytes(manifest)),
    )

    def check(data):
        shutil.rmtree(cache_dir, ignore_errors=True)
        (tmp_path / "bundle").write_bytes(data)
        try:
            bundle.unpack(tmp_path / "bundle")
        except ct.CutlassTemplatesError:
            assert list(snapshot(tmp_path)) == [Path("bundle")]
            return False
        assert all(re.match("bundle$|cache/", str(each)) for each in snapshot(tmp_path))
        assert not [each for each in upkeep.faults() if "damaged" in each]
        return True

    fuzz(bundles, check, 150)
