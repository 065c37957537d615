"""The time in which the disk is busy counts every reader of the process."""

from moe_engine import _native
from moe_engine.model_file.reader import Disk


def test_readers_that_take_turns_both_count_and_an_idle_disk_adds_nothing(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(4 << 20))
    disks = [Disk([path], threads=2) for _ in range(2)]
    before = _native.reading_seconds()
    for disk in disks:
        list(disk.read([(0, 4 << 20)]))
    after = _native.reading_seconds()
    own = [disk.reader.busy_seconds for disk in disks]
    assert after - before > max(own) and min(own) > 0
    assert _native.reading_seconds() == after
