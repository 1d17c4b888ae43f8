"""The key and the interval of a fill, from its arguments."""

import functools
import hashlib
import math

import torch

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.scalars import finite_number, whole_number

MAX_WORD = 2**64 - 1


def choose_key(seed: int | None, key: int | None) -> int:
    if (seed is None) == (key is None):
        raise InputError("give seed or key" + ("" if seed is None else ", not both"))
    if key is None:
        return key_from_seed(whole_number("seed", seed))
    key = whole_number("key", key, 0, MAX_WORD)
    if _is_poor(key):
        raise InputError(
            f"key {key} is too small or too regular, and would give repeated or uneven words: "
            f"pass seed={key} instead, which is hashed into a good key"
        )
    return key


@functools.lru_cache(maxsize=256)
def _is_poor(key: int) -> bool:
    """Squares mixes counter·key modulo 2⁶⁴, and fails where that is small for a small counter.

    Euclid's algorithm visits each counter that comes nearer to 0 than all before it. Of random keys, one in
    ten million is poor.
    """
    if key % 2**24 == 0:  # the stream would start again within 2⁴⁰ words
        return True
    (earlier, counter), (farther, distance) = (0, 1), (2**64, key)
    while distance:
        if counter * distance < 2**32:
            return True
        times, rest = divmod(farther, distance)
        (earlier, counter), (farther, distance) = (counter, earlier + times * counter), (distance, rest)
    return False


@functools.lru_cache(maxsize=256)
def key_from_seed(seed: int) -> int:
    """A key of the kind Widynski asks for: odd, with eight different non-zero hex digits in each half."""
    entropy = int.from_bytes(hashlib.blake2b(hex(seed).encode(), digest_size=16).digest())
    entropy, last = divmod(entropy, 8)
    digits = [2 * last + 1]
    while len(digits) < 16:
        half = digits[len(digits) // 8 * 8 :]
        unused = [digit for digit in range(1, 16) if digit not in half]
        entropy, choice = divmod(entropy, len(unused))
        digits.append(unused[choice])
    return sum(digit << 4 * place for place, digit in enumerate(digits))


def scale_and_centre(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    """What takes a signed word into the interval."""
    low, high = finite_number("low", low), finite_number("high", high)
    if low > high:
        raise InputError(f"low is {low}, which is above high, {high}")
    if not dtype.is_floating_point:
        if (low, high) != (0, 1):
            raise InputError(f"low and high are for floats; out has dtype {dtype}, and takes whole words")
    elif max(-low, high) > torch.finfo(dtype).max:
        raise InputError(f"low and high must fit {dtype}, but are {low} and {high}")
    return math.ldexp(high - low, -32), (low + high) / 2


def as_signed(word: int) -> int:
    """The int64 with the same low 64 bits."""
    return (word + 2**63) % 2**64 - 2**63
