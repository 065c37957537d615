"""The n-gram table stays on disk, and its rows come back right from anywhere in it."""

import os
import subprocess
import sys

import numpy as np
import pytest

from moe_engine import _native
from moe_engine.model_file.formats import F32, FP8
from moe_engine.model_file.header import TensorInfo
from moe_engine.model_file.reader import Disk
from moe_engine.models.ngram_table import NgramHash, NgramTable
from moe_engine.runner import ngram_rows
from moe_engine.runner.batch import Feed
from moe_engine.runner.ngram_rows import NgramRows
from moe_engine.runner.sequences import Sequence
from standins.ngrams import MULTIPLIERS
from tests.support.engine.scheduler_rig import words

WIDTH = 40  # so that some rows lie across two sectors
SIZES = (20_000_003, 20_000_023, 20_000_033, 20_000_047)
HASH = NgramHash(MULTIPLIERS, SIZES, tuple(np.cumsum([0, *SIZES[:-1]]).tolist()), 248_044, 248_056)
ROWS = TensorInfo("table", (sum(SIZES), WIDTH), F32, offset=96)
TOKENS = [248_319, *words(200, 0), 248_044, 5, 6, 7, 8, 6, 7, 8]
REFUSED = """
import os, sys, numpy as np
from moe_engine import _native
from moe_engine.sandbox.seccomp import Refusal, restrict
for number in (209, 206):  # io_submit, then io_setup too
    restrict([Refusal(number)])
    cpu, ids, out = _native.Cpu(1, ""), np.arange(0, 600, 2, "u8"), np.empty((300, 1024), "f4")
    table = _native.RowTable([os.fsencode(sys.argv[1])], cpu, 0, 4096, 0, 1024, 1.0, 1)
    table.fetch(ids.ctypes.data, len(ids), 0, 0)
    table.decode(0, len(ids), out.ctypes.data)
    sys.stdout.buffer.write(out.tobytes())
"""


def expected_rows(tokens):
    """In Python's own integers."""
    for at, token in enumerate(tokens):
        first = tokens[at - 1] if at else HASH.boundary
        second = tokens[at - 2] if at > 1 and first != HASH.boundary else HASH.boundary
        pair = token * MULTIPLIERS[0] ^ first * MULTIPLIERS[1]
        hashes = [pair] * 2 + [pair ^ second * MULTIPLIERS[2]] * 2
        yield [h % size + at for h, size, at in zip(hashes, SIZES, HASH.offsets, strict=True)]


def content(row):
    return np.random.default_rng(row).normal(size=WIDTH).astype(np.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A sparse file of 12.8 GB, in which only the rows of TOKENS are written."""
    with (path := tmp_path_factory.mktemp("rows") / "table").open("wb") as file:
        file.truncate(ROWS.offset + ROWS.nbytes)
        for row in np.ravel(list(expected_rows(TOKENS))).tolist():
            os.pwrite(file.fileno(), content(row).tobytes(), ROWS.offset + row * ROWS.row_bytes)
    yield path
    path.unlink()


def opened(path, table=None):
    table = table or NgramTable(HASH, ROWS, None)
    return NgramRows(table, [path], Disk([path], threads=1), _native.Cpu(1, ""))


def fetched(rows, first, end):
    rows.fetch([Feed(Sequence(TOKENS[:first]), TOKENS[first:end])], decoding=False)
    return rows.read(0, end - first)


@pytest.mark.parametrize("cache_bytes", [0, 5000, ngram_rows.CACHE_BYTES])
def test_rows_past_4_gib_are_right_whatever_the_cache_holds(path, cache_bytes, monkeypatch):
    monkeypatch.setattr(ngram_rows, "CACHE_BYTES", cache_bytes)
    ids = list(expected_rows(TOKENS))
    assert np.max(ids) * ROWS.row_bytes > 8 << 30
    expected = np.array([np.hstack([content(row) for row in own]) for own in ids])
    rows = opened(path)
    for first, end in ((0, 1), (1, 2), (0, len(TOKENS)), (202, 204), (2, len(TOKENS))):
        np.testing.assert_array_equal(fetched(rows, first, end), expected[first:end])


def test_a_chunks_first_rows_are_right_before_its_last_have_come(path):
    tokens = TOKENS * 3  # so that rows which are read early also belong at the end
    whole, in_parts = opened(path), opened(path)
    for rows in (whole, in_parts):
        rows.fetch([Feed(Sequence(), tokens)], decoding=False)
    found = np.vstack([in_parts.read(at, 1) for at in range(len(tokens))])
    whole.wait()
    np.testing.assert_array_equal(found, whole.read(0, len(tokens)))


def test_a_row_is_read_once(path):
    """The last two tokens repeat earlier n-grams."""
    rows = opened(path)
    distinct = {*np.ravel(list(expected_rows(TOKENS))[203:]).tolist()}
    assert len(distinct) == 4 * 6 - 6
    offsets = (ROWS.offset + row * ROWS.row_bytes for row in distinct)
    needed = sum(offset % _native.SECTOR + ROWS.row_bytes for offset in offsets)
    for _ in range(2):
        fetched(rows, 203, 209)
        assert rows.bytes_read == needed


def native_table(path):
    cpu = _native.Cpu(1, "")
    shape = ROWS.offset, ROWS.row_bytes, F32.id, WIDTH, 1.0
    return _native.RowTable([os.fsencode(path)], cpu, *shape, 1)


def start(table, ids, largest_gap=0):
    ids = np.array(ids, np.uint64)
    table.fetch(ids.ctypes.data, len(ids), 0, largest_gap)


@pytest.mark.parametrize("largest_gap", [0, 100, 2000, 1 << 30])
def test_rows_that_share_reads_are_right_as_they_come(tmp_path, largest_gap):
    """The widest gap fills the longest reads, and the rounds' buffers."""
    rng = np.random.default_rng(0)
    stored = rng.random((50_000, WIDTH), np.float32)
    (path := tmp_path / "table").write_bytes(bytes(ROWS.offset) + stored.tobytes())
    ids = [*rng.integers(0, len(stored), 5000), 0, len(stored) - 1]
    table = native_table(path)
    start(table, ids, largest_gap)
    found = np.empty((len(ids), WIDTH), np.float32)
    for place, row in enumerate(found):
        table.decode(place, 1, row.ctypes.data)
        assert table.arrived > place
    np.testing.assert_array_equal(found, stored[ids])


@pytest.mark.parametrize(
    ("largest_gap", "reads"),
    [(1599, [(100, 1), (111, 1), (900, 1)]), (1600, [(100, 12), (900, 1)])],
)
def test_near_rows_share_a_read(path, largest_gap, reads):
    table = native_table(path)
    start(table, [111, 900, 100], largest_gap)
    table.wait()
    leads = sum((ROWS.offset + first * ROWS.row_bytes) % _native.SECTOR for first, _ in reads)
    assert table.bytes_read == leads + sum(rows for _, rows in reads) * ROWS.row_bytes


def test_gaps_are_read_through_once_the_disk_has_shown_its_rate(path, monkeypatch):
    monkeypatch.setattr(ngram_rows, "SMALL_READ_SECONDS", 100)
    hashing = NgramHash((1, 1), sizes=(1, 1), offsets=(0, 20), boundary=0, image=0)
    table, disk = NgramTable(hashing, ROWS, None), Disk([path], threads=1)
    found = []
    for _ in range(2):
        rows = NgramRows(table, [path], disk, _native.Cpu(1, ""))
        fetched(rows, 0, 1)
        found.append(rows.bytes_read)
        list(disk.read([(0, 1 << 20)]))
    through = ROWS.offset + 21 * ROWS.row_bytes
    assert found == [ROWS.offset + ROWS.row_bytes + through, through]


def test_a_batch_tells_what_is_left_and_is_given_up_for_the_next(path):
    """It has so many reads that few are made before the next batch starts."""
    count = 400_000
    table = native_table(path)
    start(table, np.arange(count) * 128)  # each at the same place in a sector
    assert table.seconds_until(count) > 0 == table.seconds_until(table.arrived)
    row = next(expected_rows(TOKENS))[0]
    start(table, [row])
    table.decode(0, 1, (found := np.empty(WIDTH, np.float32)).ctypes.data)
    np.testing.assert_array_equal(found, content(row))
    assert table.bytes_read < count * (ROWS.offset + ROWS.row_bytes)
    assert (table.arrived, table.seconds_until(1)) == (1, 0)


@pytest.mark.parametrize("anticipated", [TOKENS[:50], TOKENS[:100], TOKENS, TOKENS[1:]])
def test_a_chunk_is_right_whatever_was_anticipated(path, anticipated, monkeypatch):
    monkeypatch.setattr(ngram_rows, "CACHE_BYTES", 0)
    rows = opened(path)
    rows.anticipate(Feed(Sequence(), anticipated))
    rows.wait()
    assert rows.arrived_tokens == len(anticipated)
    before = rows.bytes_read
    np.testing.assert_array_equal(fetched(rows, 0, 100), fetched(opened(path), 0, 100))
    assert (rows.bytes_read == before) == (anticipated[:100] == TOKENS[:100])


@pytest.mark.parametrize("end", [150, 200, len(TOKENS)])
def test_the_next_chunk_is_read_ahead(path, end, monkeypatch):
    """Without a cache to fall back on. A chunk longer than the one announced is read anew."""
    monkeypatch.setattr(ngram_rows, "CACHE_BYTES", 0)
    rows = opened(path)
    rows.fetch([Feed(Sequence(), TOKENS[:100], upcoming=TOKENS[100:200])], decoding=False)
    first = np.vstack([rows.read(0, 60), rows.read(60, 40)])
    rows.wait()
    before = rows.bytes_read
    rows.anticipate(Feed(Sequence(TOKENS[:100]), TOKENS[100:]))
    found = np.vstack([first, fetched(rows, 100, end)])
    assert (rows.bytes_read == before) == (end <= 200)
    np.testing.assert_array_equal(found, fetched(opened(path), 0, end))


def test_an_images_rows_count_as_its_token():
    np.testing.assert_array_equal(
        HASH.rows([3, -9], [-77, 4]), HASH.rows([3, 248_056], [248_056, 4])
    )


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the calls' numbers are x86-64's")
def test_rows_are_right_where_the_kernel_refuses_asynchronous_reads(tmp_path):
    rows = np.random.default_rng(0).normal(size=(600, 1024)).astype(np.float32)
    rows.tofile(path := tmp_path / "table")
    found = subprocess.check_output([sys.executable, "-c", REFUSED, path])
    assert found == 2 * rows[::2].tobytes()


@pytest.mark.parametrize(("tokens", "size"), [(9, 1 << 20), (len(TOKENS), 12_000_000_000)])
def test_a_failed_read_is_reported_and_leaves_nothing_in_the_cache(tmp_path, tokens, size):
    """Many rows are read several at a time, and only some of those lie past the end."""
    (path := tmp_path / "table").touch()
    os.truncate(path, ROWS.offset + ROWS.nbytes)
    rows = opened(path)
    os.truncate(path, size)
    for _ in range(2):
        with pytest.raises(_native.ReadError, match="shrunk"):
            fetched(rows, 0, tokens)


def test_a_table_of_fp8_takes_its_scale(tmp_path):
    path = tmp_path / "table"
    path.write_bytes(np.float32(0.25).tobytes().ljust(32, b"\0") + bytes([0x38] * 32 + [0xC4] * 32))
    hashing = NgramHash((1, 1), sizes=(1, 1), offsets=(1, 0), boundary=0, image=0)
    table = NgramTable(hashing, TensorInfo("", (2, 32), FP8, 32), TensorInfo("", (1,), F32, 0))
    assert fetched(opened(path, table), 0, 1).tolist() == [[-0.75] * 32 + [0.25] * 32]
