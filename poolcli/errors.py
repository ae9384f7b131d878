"""User-facing errors, whose messages name options as flags or as keywords, and the formatting of values in messages."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from string.templatelib import Template, convert
from typing import Any, NamedTuple

_MAX_CAUSE_LENGTH = 300  # characters kept of a library's own message


class Option(NamedTuple):
    """An option in an error message, which the command shows as a flag and the Python API as a keyword."""

    keyword: str  # as in Python, such as voxel_size
    value: object = None  # True for a switch that the message tells the user to add; None to show the name alone

    def format_long_flag(self) -> str:
        """Return the long flag without the value, such as `--voxel-size`."""
        return "--" + self.keyword.rstrip("_").replace("_", "-")

    def format_flag(self) -> str:
        """Return the command-line form, such as `--voxel-size 2um`."""
        flag = "-o" if self.keyword == "output" else self.format_long_flag()
        return flag if self.value is None or self.value is True else f"{flag} {self.value}"

    def format_keyword(self) -> str:
        """Return the Python form, such as `voxel_size='2um'`."""
        return self.keyword if self.value is None else f"{self.keyword}={self.value!r}"


# A t-string may interpolate an Option, a PoolError or another Message.
type Message = str | Template


def format_message(message: object, uses_keywords: bool = False) -> str:
    """Return the text of `message`, with each Option as a flag or, with `uses_keywords`, as a keyword."""
    if isinstance(message, Option):
        return message.format_keyword() if uses_keywords else message.format_flag()
    if isinstance(message, PoolError):
        return message.format_text(uses_keywords)
    if not isinstance(message, Template):
        return str(message)
    parts = []
    for part in message:
        if isinstance(part, str):
            parts.append(part)
        elif isinstance(part.value, Option | PoolError | Template):
            parts.append(format_message(part.value, uses_keywords))
        else:
            parts.append(format(convert(part.value, part.conversion), part.format_spec))
    return "".join(parts)


def join_options(keywords: Sequence[str]) -> Template:
    """Return a message that lists the options with these `keywords`, as in `--a, --b and --c`."""
    message = t"{Option(keywords[0])}"
    for position, keyword in enumerate(keywords[1:], start=2):
        separator = " and " if position == len(keywords) else ", "
        message += t"{separator}{Option(keyword)}"
    return message


class PoolError(Exception):
    """A job has failed. The message gives the cause and, where there is one, the remedy."""

    exit_code = 1
    path: str | None = None

    def __init__(self, message: Message) -> None:
        super().__init__(format_message(message))
        self._keyword_text = format_message(message, uses_keywords=True)

    def __str__(self) -> str:
        return self.format_text()

    def format_text(self, uses_keywords: bool = False) -> str:
        """Return the message after its path. With `uses_keywords`, it names options as Python keywords."""
        cause = self._keyword_text if uses_keywords else self.args[0]
        return cause if self.path is None else f"{self.path}: {cause}"

    def switch_to_keywords(self) -> None:
        """Make `str` name options as Python keywords."""
        self.args = (self._keyword_text,)

    def append_detail(self, detail: Message) -> None:
        """Add the clause `detail` to the end of the message."""
        self.args = (f"{self.args[0]}; {format_message(detail)}",)
        self._keyword_text += f"; {format_message(detail, uses_keywords=True)}"

    def prepend_subject(self, subject: str) -> None:
        """Start the message with `subject`, the part of the job that failed."""
        self.args = (f"{subject}: {self.args[0]}",)
        self._keyword_text = f"{subject}: {self._keyword_text}"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would call the class with the finished message, which subclasses do not take.
        return _restore_error, (type(self), self.args), vars(self)


def _restore_error(error_type: type[PoolError], args: tuple[Any, ...]) -> PoolError:
    return error_type.__new__(error_type, *args)


class UsageError(PoolError):
    """The options are invalid, regardless of the contents of any file."""

    exit_code = 2


@contextmanager
def add_error_context(path: str, action: str = "") -> Iterator[None]:
    """Set `path` on a PoolError that the block raises, unless it has one or is a UsageError.

    With an `action`, such as "read it", any other exception becomes a PoolError too, since format
    libraries raise nearly every built-in type on corrupt files.
    """
    try:
        yield
    except PoolError as error:
        if error.path is None and not isinstance(error, UsageError):
            error.path = str(path)
        raise
    except Exception as error:
        if not action:
            raise
        raise make_path_error(path, f"cannot {action}: {_describe_exception(error)}") from error


@contextmanager
def add_step_context(step_name: str) -> Iterator[None]:
    """Name a step of a chain in a PoolError that the block raises. An empty `step_name` adds nothing."""
    try:
        yield
    except PoolError as error:
        if step_name:
            error.prepend_subject(step_name)
        raise


def make_path_error(path: str, cause: Message) -> PoolError:
    """Return a PoolError with the message `cause` for the file at `path`."""
    error = PoolError(cause)
    error.path = str(path)  # unlike a Url, plain text has no credentials to pickle
    return error


def _describe_exception(error: Exception) -> str:
    """Return the message of `error` as one line of bounded length."""
    if isinstance(error, MemoryError):
        return "out of memory"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:_MAX_CAUSE_LENGTH]


def make_locked_file_error() -> PoolError:
    """Return the error for a file that another process has open for writing."""
    return PoolError("is open for writing in another program; close it there and run again")


def make_missing_extra_error(feature: str, extra: str) -> PoolError:
    """Return the error for a `feature` whose optional dependencies, the package extra `extra`, are not installed."""
    return PoolError(f"{feature} needs the extra '{extra}': run pip install '.[{extra}]' in poolcli's directory")


def find_similar_name(name: str, known_names: Iterable[str], min_similarity: float = 0.6) -> str | None:
    """Return the one of `known_names` that `name` most resembles in any letter case, or None if none does."""
    from difflib import get_close_matches

    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    matches = get_close_matches(name.lower(), names_by_lowercase, n=1, cutoff=min_similarity)
    return names_by_lowercase[matches[0]] if matches else None


def format_size(size: float) -> str:
    """Return `size` bytes, rounded up, in the form that the memory option accepts."""
    for suffix, unit_bytes, min_count in (("T", 2**40, 10), ("G", 2**30, 10), ("M", 2**20, 1), ("K", 2**10, 1)):
        if size >= min_count * unit_bytes:
            return f"{math.ceil(size / unit_bytes)}{suffix}"
    return f"{math.ceil(size)}B"


def format_shape(shape: Iterable[object]) -> str:
    """Return `shape` as in 4x5x6."""
    return "x".join(map(str, shape))


def format_named_list(axis_names: Sequence[str], values: Iterable[object]) -> str:
    """Return `values` in the form that per-axis options accept, as in x=2,y=2,z=5."""
    return ",".join(f"{name}={value}" for name, value in zip(axis_names, values, strict=True))


def format_spacing(axis_names: Sequence[str], spacings: Sequence[float | None], units: Sequence[str | None]) -> str:
    """Return `spacings` with their axes and units, as in x=2,y=2,z=5 mm; or "" unless every axis has one."""
    if not spacings or None in spacings:
        return ""
    if len(set(units)) == 1:
        numbers = [f"{spacing:.5g}" for spacing in spacings]
        return f"{format_named_list(axis_names, numbers)} {units[0] or ''}".strip()
    quantities = [f"{spacing:.5g}{unit or ''}" for spacing, unit in zip(spacings, units, strict=True)]
    return format_named_list(axis_names, quantities)
