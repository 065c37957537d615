"""The disk that experts are read from."""

import os
from collections.abc import Iterator
from pathlib import Path

from moe_engine import _native
from moe_engine.backends.bandwidth import disk_rate, sample_file
from moe_engine.model_file import gds
from moe_engine.model_file.reader import Disk
from moe_engine.model_file.shards import largest_file
from moe_gateway.ctl.doctor.finding import Finding
from moe_gateway.status.wording import bandwidth
from moe_gateway.systemd.mounts import Mount, mount_of

SLOW_DISK = 1e9  # SATA ends at 0.55 GB/s, and NVMe begins at about 1.5
READS = 128
SAMPLE_BYTES = 64 << 20
MOVE = "keep the model on an NVMe SSD with ext4 or XFS"


def check_storage(model: Path | None, folder: Path, card: str | None) -> Iterator[Finding]:
    """Checks the disk's speed, O_DIRECT and GPUDirect Storage. Without a model, it reads a file of
    its own from where `folder` is or would be."""
    model = model and largest_file(model)
    place = model or next(path for path in (folder, *folder.parents) if os.path.isdir(path))
    try:
        rate, direct = _measure(model) if model else _measure_sample(place)
    except (OSError, _native.ReadError) as error:
        detail = f"{place} cannot be used ({getattr(error, 'strerror', None) or error})"
        remedy = "check its permissions, its free space and the disk"
        yield Finding("disk", "fail" if model else "warn", detail, remedy)
        yield Finding("o_direct", "n/a", "nothing could be read")
    else:
        yield speed_finding(rate, place)
        yield direct_finding(direct, mount_of(place))
    yield gds_finding(card, mount_of(place))


def _measure(path: Path) -> tuple[float, bool]:
    return disk_rate(path, READS), Disk([path]).reader.direct


def _measure_sample(folder: Path) -> tuple[float, bool]:
    with sample_file(folder, SAMPLE_BYTES) as sample:
        return _measure(sample)


def speed_finding(rate: float, place: Path) -> Finding:
    detail = f"{bandwidth(rate)} in expert-sized reads of {place}"
    if rate >= SLOW_DISK:
        return Finding("disk", "ok", detail)
    return Finding("disk", "warn", detail, f"{MOVE}, or raise limits.ram so that fewer are read")


def direct_finding(direct: bool, mount: Mount) -> Finding:
    compressed = any(o.startswith("compress") and not o.endswith("=no") for o in mount.options)
    remedy = MOVE
    if mount.kind in ("tmpfs", "ramfs"):
        detail = f"{mount.kind} holds the whole file in RAM, beside the cache"
    elif not direct:
        detail = f"{mount.kind} refuses it, so reads are copied through the page cache"
    elif mount.kind == "btrfs" and compressed:
        detail = "btrfs accepts it, but buffers the files that it has compressed"
        remedy = "copy the model into an empty folder that has `chattr +m`"
    elif mount.kind == "zfs":
        detail = "ZFS accepts it, but before 2.3 it caches the reads, outside limits.ram"
        remedy = "use ZFS 2.3 or later, or set primarycache=metadata on the dataset"
    else:
        return Finding("o_direct", "ok", f"reads from {mount.kind} bypass the page cache")
    return Finding("o_direct", "warn", detail, remedy)


def gds_finding(card: str | None, mount: Mount, module: Path = gds.KERNEL_MODULE) -> Finding:
    """Says whether GPUDirect Storage can work. Never a warning, since O_DIRECT does the same
    job."""
    if card is None:
        return Finding("gds", "n/a", "no GPU is usable")
    if "GeForce" in card:
        return Finding("gds", "n/a", "GeForce cards have no GPUDirect Storage, and need none")
    if mount.kind not in ("ext4", "xfs") or not mount.source.startswith("/dev/nvme"):
        detail = f"GPUDirect Storage cannot read {mount.kind} on {mount.source}"
        return Finding("gds", "n/a", detail, f"{MOVE}, unencrypted")
    if not module.exists():
        return Finding("gds", "n/a", "the nvidia_fs module is not loaded", "install nvidia-gds")
    try:
        gds.import_kvikio()
    except gds.Unavailable as error:
        return Finding.of_error("gds", "n/a", error)
    return Finding("gds", "ok", "the card, the disk and the kernel allow GPUDirect Storage")
