"""A routing trace: a line of JSON that describes the model, then one for each step or sweep."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from moe_engine.errors import UserError
from moe_engine.protocol import ExpertShape, Record, Step, Sweep

VERSION = 1
MOST_EXPERTS = 1 << 20
_AGAIN = "record one with `moe-ctl suite record`"


class Header(Record, frozen=True, kw_only=True):
    version: int
    model: str
    shape: ExpertShape


def encode_lines(records: Sequence[Header | Step | Sweep]) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)


class Traces:
    """Several files of one model, as one trace. Going through it reads them again."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = [Path(os.path.expanduser(path)) for path in paths]
        headers = [_header(path) for path in self._paths]
        self.model = headers[0].model
        self.shape = max((header.shape for header in headers), key=lambda s: len(s.slot_bytes))
        for path, header in zip(self._paths, headers, strict=True):
            if not _of_one_model(header.shape, self.shape):
                other = next(
                    p for p, h in zip(paths, headers, strict=True) if h.shape is self.shape
                )
                raise UserError(f"{path} and {other} are of different models; give one's traces")

    def __iter__(self) -> Iterator[Step | Sweep]:
        decoder = msgspec.json.Decoder(Step | Sweep)
        for path in self._paths:
            for number, line in _lines(path):
                if number == 1 or not line.strip():
                    continue
                try:
                    record = decoder.decode(line)
                except (msgspec.DecodeError, UnicodeError):
                    if not line.endswith(b"\n"):  # the recording was killed
                        break
                    record = None
                if record is None or not self._fits(record):
                    raise UserError(f"{path} is damaged at line {number}; {_AGAIN}")
                yield record

    def _fits(self, record: Step | Sweep) -> bool:
        layers = len(self.shape.slot_bytes)
        per_layer = self.shape.per_layer
        if isinstance(record, Step):
            ids = record.experts
        elif 0 <= record.layer < layers and len(record.counts) == per_layer:
            ids = [id for token in record.recent for id in token]
            if not self.shape.slot_bytes[record.layer]:
                return False
        else:
            return False
        if not ids or min(ids) < 0 or max(ids) >= layers * per_layer:
            return False
        return all(self.shape.slot_bytes[id // per_layer] for id in ids)


def _of_one_model(shape: ExpertShape, longest: ExpertShape) -> bool:
    """An MTP head, where one was loaded, is one more layer."""
    without_head = msgspec.structs.replace(
        longest, expert_bytes=longest.expert_bytes[:-1], slot_bytes=longest.slot_bytes[:-1]
    )
    return shape in (longest, without_head)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            yield from enumerate(iter(lambda: file.readline(1 << 22), b""), 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}); check the path") from None


def _header(path: Path) -> Header:
    line = next(_lines(path), (1, b""))[1].removeprefix(b"\xef\xbb\xbf")
    try:
        header = msgspec.json.decode(line, type=Header)
    except (msgspec.DecodeError, UnicodeError):
        raise UserError(f"{path} is no routing trace; {_AGAIN}") from None
    if header.version != VERSION:
        raise UserError(f"{path} has format version {header.version}, not {VERSION}; {_AGAIN}")
    shape = header.shape
    layers = zip(shape.slot_bytes, shape.expert_bytes, strict=False)
    expert_sizes = [size for pair in layers if any(pair) for size in pair]  # 0, 0: no experts
    sizes = [shape.per_layer, shape.working_slots, *expert_sizes]
    if (
        not 0 < len(shape.slot_bytes) * shape.per_layer <= MOST_EXPERTS
        or len(shape.slot_bytes) != len(shape.expert_bytes)
        or not expert_sizes
        or not 0 < min(sizes) <= max(sizes) < 1 << 31
    ):
        raise UserError(f"{path} is damaged at line 1; {_AGAIN}")
    return header
