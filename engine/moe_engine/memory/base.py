"""Raw memory on one device, reached by address."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike, NDArray

MIB = 1 << 20
Copy = tuple[int, int, int]  # target, source, bytes


def round_up(value: int, unit: int) -> int:
    return value + -value % unit


def mebibytes(count: float) -> str:
    return f"{count / MIB:,.0f} MiB"


@dataclass(frozen=True)
class Block:
    address: int
    nbytes: int
    gpu_address: int = 0  # where kernels find it


class Memory(ABC):
    """Operations take effect in order, and in order with the device's ops."""

    def reported_bytes(self) -> int | None:
        """What a driver says that this process holds of it, where one says."""
        return None

    @abstractmethod
    def rounded(self, nbytes: int) -> int:
        """What an allocation of this size really takes."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Block: ...

    @abstractmethod
    def free(self, block: Block) -> None: ...

    @abstractmethod
    def write(self, address: int, data: NDArray[Any]) -> None: ...

    @abstractmethod
    def read(self, address: int, dtype: DTypeLike, *shape: int) -> NDArray[Any]: ...

    @abstractmethod
    def zero(self, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def copy(self, copies: Iterable[Copy]) -> None:
        """Returns when they are done. On a GPU, either side may be pinned RAM."""
