"""Random numbers that are pure functions of their keys. A changed key moves every stored run to another stream."""

import hashlib
from functools import lru_cache


def hash_of(*keys: object) -> int:
    """A 63-bit number that depends on the keys alone. It takes the place of a random generator with a state."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def uniform(*keys: object) -> float:
    """A number in [0, 1) that depends on the keys alone."""
    return (hash_of(*keys) >> 10) / 2**53


@lru_cache(maxsize=64)
def shuffled(count: int, *keys: object) -> list[int]:
    """A permutation of range(count) that depends on the keys alone."""
    return sorted(range(count), key=lambda index: hash_of(*keys, index))
