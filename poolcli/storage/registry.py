"""Selects the store for a path. Network code is imported only for a URL."""

import os

from poolcli.storage.paths import get_scheme, is_url
from poolcli.storage.store import FileUnavailable, LocalStore, Store


def get_store(path: str) -> Store:
    """Return a new store that serves `path`. Close it after reading byte ranges, which may cache downloads."""
    if not is_url(path):
        return LocalStore()
    if get_scheme(path) == "s3":
        from poolcli.storage.s3 import S3Store

        return S3Store()
    from poolcli.storage.http import HttpStore

    return HttpStore()


def read_file(path: str) -> bytes | None:
    """Return the content of the file at `path`, or None if it does not exist."""
    content = get_store(path).read(path)
    return None if content is None else bytes(content.data)


def is_file(path: str) -> bool:
    """Return whether `path` is a regular file. S3 answers 403 for a missing key to those who may not list."""
    if not is_url(path):
        return os.path.isfile(path)
    try:
        return get_store(path).get_state(path) is not None
    except FileUnavailable:
        return False
