"""Files in a zip archive."""

import posixpath
import zipfile
from collections.abc import Collection, Iterator
from typing import IO

from poolcli.errors import PoolError
from poolcli.storage.paths import decode_path
from poolcli.storage.store import ByteRange, Content, FileState, Store, read_range


class ZipStore(Store):
    """The members of the archive in `file`, as paths below `archive_path`.

    `archive_path` stands for the shallowest directory of the archive that contains one of `root_file_names`.
    """

    def __init__(self, archive_path: str, file: IO[bytes], root_file_names: Collection[str]) -> None:
        self._path_prefix = decode_path(archive_path) + "/"
        try:
            self._archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise PoolError("is truncated or not a zip file; copy it again") from None
        members = [member for member in self._archive.infolist() if not member.is_dir()]
        candidates = [member.filename for member in members if posixpath.basename(member.filename) in root_file_names]
        root_file = min(candidates, key=lambda name: name.count("/"), default="")
        root = posixpath.join(posixpath.dirname(root_file), "")
        self._members = {
            self._path_prefix + member.filename.removeprefix(root): member
            for member in members
            if member.filename.startswith(root)
        }

    def _find_member(self, path: str) -> zipfile.ZipInfo | None:
        return self._members.get(decode_path(path))

    def read(self, path: str, byte_range: ByteRange = None) -> Content | None:
        member = self._find_member(path)
        if member is None:
            return None
        with self._archive.open(member) as file:
            return Content(read_range(file, member.file_size, byte_range), _get_member_state(member))

    def get_state(self, path: str) -> FileState | None:
        member = self._find_member(path)
        return None if member is None else _get_member_state(member)

    def can_list(self, directory: str) -> bool:
        return True

    def list_keys(self, directory: str) -> Iterator[str]:
        prefix = decode_path(directory) + "/"
        return (path.removeprefix(prefix) for path in self._members if path.startswith(prefix))

    def close(self) -> None:
        self._archive.close()


def _get_member_state(member: zipfile.ZipInfo) -> FileState:
    return FileState(inode=member.CRC, size=member.file_size, modified=0, changed=0)
