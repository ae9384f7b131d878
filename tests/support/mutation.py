"""Seeded corruption of file contents, for fuzzing parsers."""

import random

_PATCHES = (b"\xff", b"\0", b"\1", b"\x80", b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\0", b"\0\0\xc0\x7f")


def mutate_bytes(content, seed, offsets, patches=_PATCHES):
    """Return `content` with a few of `patches`, or random bytes, written at some of `offsets`."""
    generator = random.Random(seed)
    mutated = bytearray(content)
    for _ in range(generator.choice([1, 1, 2, 5])):
        offset = generator.choice(offsets)
        patch = generator.choice([*patches, generator.randbytes(1), generator.randbytes(4)])
        mutated[offset : offset + len(patch)] = patch
    return bytes(mutated)


def assert_clear_error(error, seed):
    """Check that the PoolError `error` is short, and does not wrap a library's exception."""
    assert len(str(error)) < 400, seed
    cause = error
    while cause is not None:
        assert type(cause).__module__.startswith("poolcli"), (seed, error)
        cause = cause.__cause__
    assert "cannot read it" not in str(error), seed
    assert "cannot write it" not in str(error), seed
