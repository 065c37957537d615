"""Shows AddressSanitizer where the engine's buffers end. It knows only malloc's, and the engine
maps its memory and cuts it up itself."""

import ctypes

from moe_engine.memory.host import HostMemory
from moe_engine.memory.scratch import ALIGNMENT, Scratch


def install():
    """Poisons the margins of each block of RAM, and a gap after each of the CPU's activations.
    Does nothing in a process without AddressSanitizer."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "__asan_poison_memory_region"):
        return
    poison = process.__asan_poison_memory_region
    unpoison = process.__asan_unpoison_memory_region
    poison.argtypes = unpoison.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    allocate, free, take = HostMemory.allocate, HostMemory.free, Scratch.take

    def mapping_of(memory, address):
        area = memory._maps[address]
        return ctypes.addressof(ctypes.c_char.from_buffer(area)), len(area)

    def allocate_between_margins(memory, nbytes):
        block = allocate(memory, nbytes)
        start, length = mapping_of(memory, block.address)
        end = block.address + block.nbytes
        poison(start, block.address - start)
        poison(end, start + length - end)
        return block

    def free_with_margins(memory, block):
        unpoison(*mapping_of(memory, block.address))
        free(memory, block)

    def free_the_rest(memory):
        """Poison would outlast a mapping, and meet whatever is mapped there next."""
        for address in memory._maps:
            unpoison(*mapping_of(memory, address))

    def take_before_a_gap(scratch, nbytes):
        """Dry runs take the gap too, so the memory plan has room for it."""
        address = take(scratch, nbytes + ALIGNMENT)
        if type(scratch._arena.memory) is HostMemory:
            unpoison(address, nbytes)
            poison(address + nbytes, ALIGNMENT)
        return address

    HostMemory.allocate = allocate_between_margins
    HostMemory.free = free_with_margins
    HostMemory.__del__ = free_the_rest
    Scratch.take = take_before_a_gap
