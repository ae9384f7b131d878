"""Paths that may be URLs. A URL's credentials and query are split off here, once."""

import os
import posixpath
import re
from typing import Self

from poolcli.errors import UsageError

READ_SCHEMES = ("s3", "https", "http")
WRITTEN_SCHEMES = ("s3",)

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_HOST = r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::\d+)?"
_SEGMENT_CHARACTERS = "/!$&'()*+,;=:@"  # need no percent-encoding in a path (RFC 3986, section 3.3)


def is_url(path: str) -> bool:
    return bool(_SCHEME.match(path))


def get_scheme(path: str) -> str:
    """Return the scheme of `path` in lower case, or "" for a local path."""
    match = _SCHEME.match(path)
    return match[1].lower() if match else ""


def is_http_url(path: str) -> bool:
    return get_scheme(path) in ("http", "https")


def check_scheme(text: str, allowed: tuple[str, ...] = ()) -> None:
    """Raise UsageError if `text` is a URL whose scheme is not in `allowed`."""
    scheme = get_scheme(text)
    if scheme and scheme not in allowed:
        alternatives = "".join(f", or {name}://" for name in allowed)
        raise UsageError(f"the URL scheme {scheme}:// is not supported here; give a path{alternatives}")


class Url(str):
    """A URL whose text has no credentials, query or fragment, so that formatting it cannot leak them.

    Only the HTTP client reads the two attributes. Derive other URLs with the functions below, which keep them.
    """

    credentials = ""  # USER:PASSWORD, percent-encoded or not
    query = ""  # without its question mark

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `text`, unless it is parsed already. In an S3 key, `?` and `#` are ordinary characters."""
        if isinstance(text, cls):
            return text
        scheme, _, remainder = text.partition("://")
        credentials, remainder = _split_credentials(remainder)
        query = ""
        if scheme.lower() != "s3":
            remainder = remainder.partition("#")[0]
            remainder, _, query = remainder.partition("?")
        url = cls(f"{scheme.lower()}://{remainder}")
        url.credentials = credentials
        url.query = query
        return url

    def __eq__(self, other: object) -> bool:
        """Compare the queries too, since a query may select the file."""
        return str.__eq__(self, other) is True and self.query == getattr(other, "query", "")

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _split_credentials(text: str) -> tuple[str, str]:
    """Split what follows `://` into the credentials and the remainder, which starts with the host.

    Users paste passwords without encoding `/`, `?` and `#`. If RFC 3986 gives no valid host followed by a path,
    the credentials extend to the first `@` that does.
    """
    authority = re.split("[/?#]", text, maxsplit=1)[0]
    host_start = authority.rfind("@") + 1
    if ":" in authority and not re.match(f"{_HOST}/", text[host_start:]):
        separator = re.search(f"@(?={_HOST}/)", text)
        if separator:
            host_start = separator.end()
    return text[:host_start].removesuffix("@"), text[host_start:]


def replace_path(original: str, path: str) -> str:
    """Return `path`, with the credentials and query of `original` if that is a `Url`."""
    if not isinstance(original, Url):
        return path
    url = Url(path)
    vars(url).update(vars(original))
    return url


def split_origin(url: str) -> tuple[str, str]:
    """Split `url` into `SCHEME://HOST` and its path, without the slash between them."""
    scheme, _, remainder = url.partition("://")
    host, _, path = remainder.partition("/")
    return f"{scheme}://{host}", path


def encode_name(parent: str, name: str) -> str:
    """Return the file name `name` as it is written below `parent`: percent-encoded if that is an HTTP URL."""
    if not is_http_url(parent):
        return name
    from urllib.parse import quote

    return quote(name, _SEGMENT_CHARACTERS, errors="surrogateescape")


def decode_path(path: str) -> str:
    """Return `path` without percent-encoding if it is an HTTP URL, and otherwise unchanged."""
    if not is_http_url(path):
        return path
    from urllib.parse import unquote

    return unquote(path.replace("%00", "%2500"), errors="surrogateescape")  # no file name can contain NUL


def normalize_url(url: str) -> str:
    """Resolve the `.`, `..` and empty segments of `url`. The host or bucket stays the same."""
    origin, path = split_origin(url)
    return replace_path(url, origin + posixpath.normpath("/" + path.lstrip("/")).rstrip("/"))


def make_absolute(path: str) -> str:
    """Return `path` independent of the working directory."""
    return path if is_url(path) else os.path.abspath(path)


def join_path(directory: str, name: str) -> str:
    """Return the path of `name`, which is not percent-encoded, relative to `directory`."""
    if not is_url(directory):
        return os.path.join(directory, name).rstrip("/")
    url = replace_path(directory, f"{directory.rstrip('/')}/{encode_name(directory, name)}".rstrip("/"))
    has_dot_segment = not {".", ".."}.isdisjoint(name.split("/"))
    return normalize_url(url) if has_dot_segment else url


def resolve_sibling(header_path: str, name: str) -> str:
    """Return the path of the file that the header at `header_path` calls `name`. It is never on another host."""
    if is_url(name):
        name = os.path.basename(decode_path(Url.from_text(name)))
    if not is_url(header_path):
        return join_path(os.path.dirname(header_path), name)
    if os.path.isabs(name):
        name = os.path.basename(name)
    encoded_directory = re.match(r"(?is).*%2F(?=[^/]*$)", header_path) if is_http_url(header_path) else None
    if encoded_directory:  # some APIs take a whole path as one segment
        return replace_path(header_path, encoded_directory[0] + encode_name(header_path, name).replace("/", "%2F"))
    return join_path(get_parent(header_path) or header_path, name)


def get_parent(path: str) -> str | None:
    """Return the directory that contains `path`, or None for a root directory, host or bucket."""
    parent = replace_path(path, os.path.dirname(path))
    return None if parent == path or (is_url(path) and not is_url(parent)) else parent
