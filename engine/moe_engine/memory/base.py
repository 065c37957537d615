"""Raw memory on one device, reached by address."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike, NDArray

MIB = 1 << 20
Copy = tuple[int, int, int]  # target, source, bytes


def mebibytes(count: float) -> str:
    return f"{count / MIB:,.0f} MiB"


@dataclass(frozen=True)
class Block:
    address: int
    nbytes: int
    gpu_address: int = 0  # where kernels find it; 0 for RAM that is not pinned


class Memory(ABC):
    """Operations take effect in order, and in order with the device's ops."""

    headroom = 0  # of a card's free memory, which is left to other programs
    unpinned_bytes = 0  # of RAM for a card, which its driver has refused to pin

    def spare_bytes(self) -> int | None:
        """What a card has free beyond the headroom. It is negative when others use some of that."""
        return None

    def reach(self, block: Block) -> int:
        """The address at which this device's kernels find a block of RAM; 0 if they cannot."""
        return block.address

    def reported_bytes(self) -> int | None:
        """What a driver says that this process holds of it, where one says."""
        return None

    @abstractmethod
    def rounded(self, nbytes: int) -> int:
        """What an allocation of this size really takes."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Block: ...

    def allocate_unmapped(self, nbytes: int) -> Block:
        """Allocates what no GPU will touch, so that RAM need not be pinned for it."""
        return self.allocate(nbytes)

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
