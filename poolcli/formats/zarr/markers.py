"""Marker files, which workflow managers and desktops put in a store. They stay when the store is replaced."""

import os
import re
import shutil
from contextlib import suppress

from poolcli.storage.registry import get_store
from poolcli.storage.store import LocalStore

_MARKER_NAME = re.compile(
    r"\.snakemake_timestamp"
    r"|\.command\.(begin|err|log|out|run|sh|trace)|\.exitcode|\.nextflow\.log(\.\d+)?"  # Nextflow
    r"|_(started|committed)_\d+"  # Spark
    r"|(.*\.|_*)(done|success|completed?|finished)|.*\.(ok|stamp|touch)"
    r"|\.(git)?keep|\.gitignore"
    r"|\.DS_Store|\._.+|Thumbs\.db|desktop\.ini|\.directory",  # ._NAME is AppleDouble, or Hadoop's checksum of _NAME
    re.IGNORECASE,
)


def is_marker_file(key: str) -> bool:
    """Return whether the file `key`, at any depth of a store, has the name of a marker."""
    return bool(_MARKER_NAME.fullmatch(os.path.basename(key)))


def has_only_marker_files(path: str) -> bool:
    """Return whether the directory or URL `path` has at least one file, and all of its files are markers."""
    are_markers = map(is_marker_file, get_store(path).list_keys(path))
    return next(are_markers, False) and all(are_markers)


def copy_marker_files(source_directory: str, target_directory: str) -> None:
    """Copy the markers below `source_directory`, with their modification times, to their keys in `target_directory`."""
    for key in filter(is_marker_file, LocalStore().list_keys(source_directory)):
        target_path = os.path.join(target_directory, key)
        os.makedirs(os.path.dirname(target_path), exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(target_path)  # the copy that an interrupted run made
        shutil.copy2(os.path.join(source_directory, key), target_path, follow_symlinks=False)
