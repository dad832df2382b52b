"""Every row of a table's files reaches one rank with its own value, or is refused."""

import decimal
import json
import os
import tempfile
from pathlib import Path

import numpy
import pandas
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shard_support import all_ranks, as_rank, flat, numbered, small_windows

import torchgang as tg
from torchgang._data.sources import files


def save(path, table, rows_at_once=5):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table(table)
    if path.suffix.lower() in (".parquet", ""):
        pyarrow.parquet.write_table(table, path, row_group_size=rows_at_once)
        return
    open_writer = pyarrow.ipc.new_stream if path.suffix == ".arrow" else pyarrow.ipc.new_file
    with open_writer(str(path), table.schema) as writer:
        writer.write_table(table, rows_at_once)


def plain(column):
    return (
        column.tolist()
        if hasattr(column, "tolist")
        else list(map(plain, column))
        if isinstance(column, list)
        else column
    )


def read(data, name="id", ranks=1):
    """A column, from all ranks, in the table's order."""
    shards = all_ranks(data, ranks)
    rows = flat(zip(shard.row_numbers.tolist(), plain(shard[:][name]), strict=True) for shard in shards)
    assert sorted(number for number, _ in rows) == list(range(len(rows)))
    return [value for _, value in sorted(rows, key=lambda row: row[0])]


FILES = st.lists(
    st.tuples(
        st.sampled_from(["", "a", "a/b", "a/b/c d", "[x]"]),
        st.sampled_from([".parquet", ".PARQUET", "", ".feather", ".FEATHER", ".arrow"]),
        st.integers(0, 23),
    ),
    min_size=1,
    max_size=5,
)


@settings(max_examples=40)
@given(FILES, st.sampled_from(["", "/", "/*", "/**", "/**/*", "/**/part*"]), st.booleans(), st.integers(1, 4))
def test_any_layout_gives_every_row_once(layout, pattern, as_url, ranks):
    with tempfile.TemporaryDirectory() as root, small_windows():
        written = {}
        for number, (folder, suffix, rows) in enumerate(layout):
            path = Path(root, folder, f"part{number}{suffix}")
            save(path, table := numbered(rows, 100 * number))
            written[str(path)] = table["id"].to_pylist()
            for name in ("_SUCCESS", "README.md", "LICENSE", ".part0.crc"):
                (path.parent / name).write_text("no rows")
        save(Path(root, "_temporary/part9.parquet"), numbered(1))
        expected = flat(written[path] for path in sorted(written))
        assert read("file://" * as_url + root + pattern, ranks=ranks) == expected


def test_a_pattern_takes_what_it_names_and_no_more():
    for number, name in enumerate(["a.parquet", "x/b.parquet", "x/y/c.parquet", "x/y/d.feather"]):
        save(f"t/{name}", numbered(1, number))
    expected = {"**/*.parquet": [0, 1, 2], "*.parquet": [0], "*/?.parquet": [1], "x/**/[cd].*": [2, 3]}
    for pattern, rows in expected.items():
        assert read(f"t/{pattern}") == read(f"file://{os.getcwd()}/t/{pattern}") == rows
    assert read(["t/x/y", "t/**/*.parquet"]) == [2, 3, 0, 1]
    with pytest.raises(tg.UsageError, match=r"t/\*\.pq cannot be read.*no such file"):
        tg.shard(["t/a.parquet", "t/*.pq"])


@pytest.mark.parametrize(
    ("name", "problem"),
    [("b.csv", "b.csv is neither.*read_csv"), ("b.parquet", "b.parquet"), ("a.feather", "the same rows")],
)
def test_a_file_that_may_hold_rows_is_never_skipped(name, problem):
    save("t/a.parquet", numbered(1))
    Path("t", name).write_text("id\n1\n")
    if name == "a.feather":
        save(f"t/{name}", numbered(1))
    with pytest.raises(tg.UsageError, match=problem):
        tg.shard("t")


def test_a_link_to_a_missing_file_is_not_skipped():
    save("t/a.parquet", numbered(1))
    os.mkdir("t/more")
    os.symlink("absent", "t/more/b.parquet")
    for place in ("t", "t/**/*.parquet"):
        with pytest.raises(tg.UsageError, match=r"b\.parquet is a link to nothing"):
            tg.shard(place)
    assert read("t/*.parquet") == [0]


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_no_part_of_a_table_with_a_log_is_read(log, kind):
    save("lake/t/data/day=1/a.parquet", numbered(1))
    save("lake/t/metadata/b.parquet", numbered(1))
    os.symlink("lake/t/data/day=1", "link")
    assert len(tg.shard("lake/t")) == 2
    Path("lake/t", log).parent.mkdir(exist_ok=True)
    Path("lake/t", log).touch()
    inner = ["t", "t/data/day=1", "t/data/day=1/a.parquet", "t/*/day=*", "**/*.parquet", ""]
    for place in [
        "link",
        *(f"{root}lake/{each}" for each in inner for root in ("", f"file://{os.getcwd()}/")),
    ]:
        with pytest.raises(tg.UsageError, match=kind):
            len(tg.shard(place))


def _typed(kind, values):
    return st.lists(values, max_size=3).map(lambda found: pyarrow.array(found, kind))


def _integers(kind):
    return _typed(kind, st.integers(int(numpy.iinfo(kind).min), int(numpy.iinfo(kind).max)))


COLUMNS = st.one_of(
    *map(_integers, ["int8", "uint8", "int32", "uint32", "int64", "uint64"]),
    _typed("float32", st.floats(width=32, allow_nan=False)),
    _typed("float64", st.floats(allow_nan=False)),
    _typed("bool", st.booleans()),
    _typed("string", st.text(max_size=2)),
    _typed("binary", st.binary(max_size=2)),
    _typed(pyarrow.decimal128(12, 2), st.decimals(-1000, 1000, places=2)),
    _typed(pyarrow.decimal128(38, 2), st.decimals(-(10**20), 10**20, places=2)),
    _typed(pyarrow.list_(pyarrow.float32()), st.lists(st.floats(width=32, allow_nan=False), max_size=2)),
    _typed(pyarrow.list_(pyarrow.int64()), st.lists(st.integers(-(2**62), 2**62), max_size=2)),
)


@settings(max_examples=100)
@given(st.lists(COLUMNS, min_size=1, max_size=3), st.integers(1, 2))
def test_files_of_any_types_give_exact_values_or_a_refusal(columns, ranks):
    with tempfile.TemporaryDirectory() as root:
        for number, column in enumerate(columns):
            save(f"{root}/{number}.parquet", {"x": column})
        expected = flat(column.to_pylist() for column in columns)
        try:
            found = read(root, "x", ranks)
        except tg.UsageError as error:
            kinds = {str(column.type) for column in columns if len(column) or not expected}
            assert "The column 'x'" in str(error) and (
                len(kinds) > 1 or kinds & {"uint64", "decimal128(38, 2)"}
            )
            return
    for value, saved in zip(found, expected, strict=True):
        value = decimal.Decimal(repr(value)) if isinstance(saved, decimal.Decimal) else value
        assert value == saved and isinstance(value, bool) == isinstance(saved, bool)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pyarrow.array([0.5], "float32"), [1e300]),
        (pyarrow.array([1], "int8"), [2**40]),
        ([1], [0.5]),
        (pyarrow.array(["a"]).dictionary_encode(), pyarrow.array(["b"], "large_string")),
        (pyarrow.array([[0.5]], pyarrow.list_(pyarrow.float32())), [[1e300]]),
        ([[]], [[2**60 + 1]]),
        (pyarrow.array([], "string"), [1]),
    ],
)
def test_types_are_widened(first, second):
    save("t/a.parquet", {"x": first})
    save("t/b.parquet", {"x": second})
    assert read("t", "x") == pyarrow.array(first).to_pylist() + pyarrow.array(second).to_pylist()


def test_a_dataset_of_arrows_is_widened_too_and_keeps_its_filter():
    save("t/a.parquet", {"x": pyarrow.array([0.5], "float32")})
    save("t/b.parquet", {"x": [1e300, 2]})
    dataset = pyarrow.dataset.dataset("t")
    assert read(dataset, "x") == [0.5, 1e300, 2]
    assert read(dataset.filter(pyarrow.dataset.field("x") < 3), "x") == [0.5, 2]


def test_types_that_do_not_go_together_are_refused_with_both_files():
    save("t/a.parquet", {"id": [0], "x": [True]})
    save("t/b.parquet", {"id": [1], "x": [7]})
    assert read("t") == [0, 1]
    with pytest.raises(tg.UsageError, match=r"'x' is bool in .*a\.parquet, but int64 in .*b\.parquet"):
        read("t", "x")


@pytest.mark.parametrize(
    ("values", "writers"),
    [
        (["007", "7"], "pandas arrow"),
        (["1", "2"], "pandas"),
        (["true", "false"], "pandas"),
        (["3.1", "3.10"], "pandas arrow"),
        (["a/b", "c=d é%"], "pandas arrow"),
        ([0.5, 1.0], "pandas arrow"),
        ([1.0, 2.0], "pandas"),
        ([True, False], "pandas arrow"),
        ([-1, 2**40], "pandas arrow"),
    ],
)
def test_partitions_have_the_types_that_were_saved(values, writers):
    table = {"id": [0, 1], "_y": values}
    pandas.DataFrame(table).to_parquet("pandas", partition_cols=["_y"])
    options = {"format": "ipc", "partitioning": ["_y"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(pyarrow.table(table), "arrow", **options)
    for place in (folder + pattern for folder in writers.split() for pattern in ("", "/_y=*")):
        found = [value for _, value in sorted(zip(read(place), read(place, "_y"), strict=True))]
        assert repr(found) == repr(values)


def test_a_folder_of_hugging_faces_has_only_its_own_files():
    for number, name in enumerate(["data-00000-of-00001", "data-00000-of-00002", "cache-1f"]):
        save(f"set/train/{name}.arrow", numbered(2, 2 * number))
    Path("set/train/dataset_info.json").write_text("{}")
    assert read("set/train") == [0, 1, 2, 3]
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    Path("set/train/state.json").write_text(json.dumps(state))
    assert read("set/train") == read("set/train/*.arrow") == [0, 1]
    Path("set/dataset_dict.json").write_text("{}")
    with pytest.raises(tg.UsageError, match=r"splits.*set/train"):
        tg.shard("set")


def test_a_rank_reads_little_more_than_its_own_part_of_a_large_table(monkeypatch):
    monkeypatch.setattr(files, "_SMALL_BYTES", 0)
    monkeypatch.setattr(files, "_FEWEST_RUNS", 8)
    save("t.parquet", numbered(2003), rows_at_once=10)
    url = Path("t.parquet").absolute().as_uri()
    assert read(url, ranks=4) == list(range(2003))
    shard = as_rank(url, 1, 4)
    assert sum(len(batch) for _, batch in shard._source.read(shard._open().deal, 1)) < 2003 / 4 * 1.4
    assert 0.4 < (shard[:]["id"] < 1000).double().mean() < 0.6


def test_a_description_is_what_stored_checkpoints_hold():
    save("t/day=01/a.parquet", {"x": pyarrow.array([1, 2, 3], "int32")}, rows_at_once=2)
    save("t/day=02/a.parquet", {"x": [4]})
    rows = "[[{'x': 1, 'day': 1}, {'x': 2, 'day': 1}], [{'x': 3, 'day': 1}], [{'x': 4, 'day': 2}]]"
    assert tg.shard("t")._source.description == f"4 x: int32\nday: int32 {rows}"
    assert tg.shard(numbered(2))._source.description == "2 id: int64 [[{'id': 0}], [{'id': 1}]]"
    assert tg.shard("file:///t/*", ["x"])._source.description == "['file:///t/*'] ['x']"


def identity(data):
    return tg.shard(data)._source.identity()


@pytest.mark.parametrize(
    ("usual", "one", "other"),
    [
        (0.0, [1.0, 2.0], [2.0, 1.0]),
        (False, [True, False], [False, True]),
        ("", ["ab", "c"], ["a", "bc"]),
        ([], [[1, 2], [3]], [[1], [2, 3]]),
        ([["a"]], [[["b"]]], [[["c"]]]),
        (0, [None, 1], [1, None]),
    ],
)
def test_an_identity_changes_with_any_value_but_not_with_the_batches(usual, one, other):
    one, other = (pyarrow.table({"x": [usual] * 77 + each + [usual] * 200}) for each in (one, other))
    save("t.parquet", one, rows_at_once=50)
    with small_windows():
        in_pieces = identity(one)
    assert identity(one) == in_pieces != identity(other)
    before = identity("t.parquet")
    save("t.parquet", one, rows_at_once=70)
    assert identity("t.parquet") == before


def test_the_identity_of_a_url_follows_its_files():
    url = Path("t").absolute().as_uri()
    found = [identity(url)]  # as for files that only the workers see
    for name in ("a", "b"):
        save(f"t/{name}.parquet", numbered(1))
        found.append(identity(url))
    os.utime("t/a.parquet", (1, 1))
    assert len({*found, identity(url), identity(url)}) == 4
