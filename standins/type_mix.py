"""How llama.cpp's quantiser deals types out to the blocks of a Q4_K_M file."""


def has_more_bits(index: int, count: int) -> bool:
    """It favours the first and last eighth of a kind of tensor, and every third between."""
    eighth = count // 8
    return index < eighth or index >= 7 * count // 8 or (index - eighth) % 3 == 2
