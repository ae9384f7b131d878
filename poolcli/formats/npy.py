"""Reads and writes NumPy's .npy, and reads the members of an .npz."""

import io
import math
from contextlib import ExitStack
from dataclasses import replace
from typing import IO

from numpy.lib import format as npy_format

from poolcli.errors import PoolError
from poolcli.formats.base import (
    STAMP_BITS,
    BlockEncoder,
    FileSink,
    SinkRequest,
    Source,
    make_missing_dataset_error,
    select_only_dataset,
)
from poolcli.formats.locations import Location, Output
from poolcli.formats.raw import RawArrayLayout, RawSource, StreamSource, make_truncated_error
from poolcli.model.boxes import Array
from poolcli.model.volume import VolumeMetadata
from poolcli.storage.inputs import InputFile, InputSnapshot

# A file starts with a magic string of 6 bytes, the major and minor version, and the length of the header's text.
_VERSION_OFFSET = 6
_LENGTH_OFFSET = 8
_VERSION_1_TEXT_OFFSET = 10
_MAX_PREFIX_BYTES = 12
_MAX_TEXT_BYTES = 2**16

# A header has no unused field, and readers in other languages reject a comment. The bits of a stamp are therefore
# stored in its padding, as spaces and tabs.
_BITS_TO_WHITESPACE = bytes.maketrans(b"01", b" \t")
_WHITESPACE_TO_BITS = bytes.maketrans(b" \t", b"01")


def _read_header(stream: IO[bytes], path: str) -> RawArrayLayout:
    """Parse the header at the start of `stream`, which reads from the file at `path`."""
    prefix = stream.read(_MAX_PREFIX_BYTES)
    if not prefix.startswith(npy_format.MAGIC_PREFIX) or len(prefix) < _MAX_PREFIX_BYTES:
        raise PoolError("is not an NPY file (a pickle is never loaded); save it with numpy.save")
    version = prefix[_VERSION_OFFSET]
    text_offset = _VERSION_1_TEXT_OFFSET if version == 1 else _MAX_PREFIX_BYTES
    data_offset = text_offset + int.from_bytes(prefix[_LENGTH_OFFSET:text_offset], "little")
    unread_bytes = data_offset - _MAX_PREFIX_BYTES
    if version not in (1, 2, 3) or not 0 < unread_bytes < _MAX_TEXT_BYTES:
        raise PoolError(f"has a corrupt NPY header, of version {version} and {data_offset:,} bytes; copy it again")
    parse_header = npy_format.read_array_header_1_0 if version == 1 else npy_format.read_array_header_2_0
    try:
        shape, is_fortran_order, dtype = parse_header(io.BytesIO(prefix[_LENGTH_OFFSET:] + stream.read(unread_bytes)))
    except Exception as error:
        raise PoolError("has a corrupt or truncated NPY header; copy it again") from error
    c_order = tuple(range(len(shape)))
    order = c_order[::-1] if is_fortran_order else c_order
    return RawArrayLayout(path=path, offset=data_offset, shape=shape, order=order, dtype=dtype)


def _build_volume(layout: RawArrayLayout) -> VolumeMetadata:
    if layout.dtype.hasobject:
        raise PoolError("holds pickled Python objects, which are never loaded; save a numeric array")
    return VolumeMetadata.from_shape(layout.shape, layout.dtype, layout.order)


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open an .npy, or one array of an .npz."""
    open_array = _open_npz_member if location.suffix == ".npz" else _open_npy
    with ExitStack() as on_failure:
        input_file = on_failure.enter_context(InputFile(location.path).add_to_snapshot(snapshot))
        source = open_array(location, input_file, snapshot)
        on_failure.pop_all()
        return source


def _open_npy(location: Location, input_file: InputFile, snapshot: InputSnapshot) -> Source:
    if location.dataset:
        raise PoolError("an NPY file holds one array and no names; leave out the part after the colon")
    layout = _read_header(input_file.file, location.path)
    return RawSource(location, replace(_build_volume(layout), format_name="npy"), snapshot, layout, input_file)


def _open_npz_member(location: Location, input_file: InputFile, snapshot: InputSnapshot) -> Source:
    import zipfile

    if not zipfile.is_zipfile(input_file.file):
        raise PoolError("is truncated or not an NPZ file; copy it again")
    archive = zipfile.ZipFile(input_file.file)
    members = {entry.filename[:-4]: entry for entry in archive.infolist() if entry.filename.endswith(".npy")}
    key = location.dataset if location.dataset in members else (location.dataset or "").lstrip("/")
    if key not in members:
        layouts = {name: _read_header(archive.open(member), location.path) for name, member in members.items()}
        numeric_layouts = {name: layout for name, layout in layouts.items() if layout.dtype.kind in "biufc"}
        shapes = {name: layout.shape for name, layout in numeric_layouts.items() if layout.shape}
        if key:
            raise make_missing_dataset_error(key, shapes)
        key = next(iter(members)) if len(members) == 1 else select_only_dataset(location.path, shapes)
    member = members[key]
    input_file.stream = archive.open(member)
    input_file.max_compression_ratio = math.inf  # zip has codecs other than deflate
    layout = _read_header(input_file.stream, location.path)
    if layout.end > member.file_size:
        raise make_truncated_error(layout.end, member.file_size)
    volume = replace(_build_volume(layout), format_name="npz", dataset=key, is_compressed=bool(member.compress_type))
    return StreamSource(location, volume, snapshot, layout, input_file)


class NpySink(FileSink):
    """Writes an .npy. An input in Fortran order is written in that order, which avoids a transposition."""

    has_parallel_writes = True
    is_raw = True

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        c_order = tuple(range(len(volume.shape)))
        self._is_fortran_order = len(c_order) > 1 and volume.storage_order == c_order[::-1]
        super().__init__(output, volume, volume.storage_order if self._is_fortran_order else c_order, request)

    def _encode_header(self, stamp: str | None) -> bytes:
        buffer = io.BytesIO()
        descr = npy_format.dtype_to_descr(self.volume.dtype)
        fields = {"descr": descr, "fortran_order": self._is_fortran_order, "shape": self.shape}
        npy_format.write_array_header_1_0(buffer, fields)
        header = buffer.getvalue()
        if not stamp:
            return header
        stamp_bits = f"{int(stamp, 16):0{STAMP_BITS}b}".encode()
        text = header[_VERSION_1_TEXT_OFFSET:-1] + stamp_bits.translate(_BITS_TO_WHITESPACE) + b"\n"
        return header[:_LENGTH_OFFSET] + len(text).to_bytes(2, "little") + text

    def start_output(self, fill: Array | None) -> BlockEncoder:
        path, stamp = self.stage_file()
        header = self._encode_header(stamp)
        layout = RawArrayLayout(
            path=path, offset=len(header), shape=self.shape, order=self.order, dtype=self.volume.dtype
        )
        layout.initialize_file(header)
        return layout.write_box

    def read_stamp(self) -> str:
        with open(self.location.path, "rb") as file:
            newline_offset = _read_header(file, self.location.path).offset - 1
            file.seek(newline_offset - STAMP_BITS)
            stamp_bits = file.read(STAMP_BITS).translate(_WHITESPACE_TO_BITS)
        return f"{int(stamp_bits, 2):0{STAMP_BITS // 4}x}"


make_sink = NpySink
