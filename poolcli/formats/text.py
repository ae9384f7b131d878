"""Parses the text headers of NRRD and MetaImage, and voxels that are stored as decimal or hexadecimal text."""

from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from poolcli.errors import PoolError
from poolcli.model.boxes import DType
from poolcli.storage.inputs import InputFile

MAX_HEADER_BYTES = 2**24
_MAX_FIELD_LENGTH = 2**14  # characters of a field that is split into a list
_MAX_QUOTED_LENGTH = 60

_BLOCK_BYTES = 2**18
_MAX_NUMBER_LENGTH = 1000  # characters


def read_lines(input_file: InputFile) -> Iterator[tuple[str, int]]:
    """Yield each line from the start of the file, without BOM and line end, with the byte offset of the next line."""
    reader = input_file.open_reader()
    offset = 0
    while line := reader.readline(MAX_HEADER_BYTES):
        offset += len(line)
        if offset >= MAX_HEADER_BYTES:
            raise PoolError("has a corrupt header: it does not end within 16M")
        yield line.decode(errors="replace").removeprefix("\ufeff").rstrip("\r\n"), offset


def make_field_error(name: str, value: str, expected: str) -> PoolError:
    """Return the error for the field `name`, whose `value` is not what `expected` describes."""
    quoted_value = repr(value[:_MAX_QUOTED_LENGTH])[: 2 * _MAX_QUOTED_LENGTH]
    return PoolError(f"header field '{name}' is {quoted_value}; expected {expected}; correct the header")


def validate_field_length(name: str, value: str) -> None:
    """Raise a PoolError if `value` is too long to be a list with an item for each axis."""
    if len(value) > _MAX_FIELD_LENGTH:
        raise make_field_error(name, value, f"at most {_MAX_FIELD_LENGTH} characters")


def parse_list[Item](name: str, value: str, parse_item: Callable[[str], Item], expected: str) -> list[Item]:
    """Split `value` at whitespace and parse each item. A ValueError becomes the error of the field `name`."""
    validate_field_length(name, value)
    try:
        return [parse_item(token) for token in value.split()]
    except ValueError:
        raise make_field_error(name, value, expected) from None


def decode_text(file: IO[bytes], dtype: DType) -> Iterator[bytes]:
    """Parse the numbers in `file`, which whitespace or commas separate, and yield their bytes as `dtype`."""
    partial_token = b""
    while (block := file.read(_BLOCK_BYTES)) or partial_token:
        text = (partial_token + block).replace(b",", b" ")
        tokens = text.split()
        if max(map(len, tokens), default=0) > _MAX_NUMBER_LENGTH:
            raise _make_text_error(dtype)
        partial_token = tokens.pop() if block and not text[-1:].isspace() else b""
        yield _parse_tokens(tokens, dtype)


def _parse_tokens(tokens: list[bytes], dtype: DType) -> bytes:
    parse = float if dtype.kind == "f" else parse_integer
    try:
        with np.errstate(over="raise"):
            return np.array(list(map(parse, tokens)), dtype).tobytes()
    except ValueError, ArithmeticError:
        raise _make_text_error(dtype) from None


def parse_integer(token: str | bytes) -> int:
    """Parse an integer, also in the forms 3.0 and 1e+06. Raise ValueError for any other `token`."""
    try:
        return int(token)
    except ValueError:
        if not float(token).is_integer():
            raise
        return int(float(token))


def _make_text_error(dtype: DType) -> PoolError:
    return PoolError(f"is corrupt: its text voxels include a value that is not a valid {dtype.name}; copy it again")


def decode_hex(file: IO[bytes]) -> Iterator[bytes]:
    """Parse two hexadecimal digits for each byte from `file`, ignoring whitespace."""
    digits = b""
    while block := file.read(_BLOCK_BYTES):
        digits += b"".join(block.split())
        even_length = len(digits) - len(digits) % 2
        try:
            decoded = bytes.fromhex(digits[:even_length])
        except ValueError:
            raise PoolError("is corrupt: its voxels are not all hexadecimal digits; copy it again") from None
        yield decoded
        digits = digits[even_length:]
