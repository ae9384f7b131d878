"""Writes uncompressed TIFF, and selects the sink of any TIFF output."""

from math import prod

from poolcli.formats.base import BlockEncoder, FileSink, SinkRequest
from poolcli.formats.locations import Output
from poolcli.formats.raw import RawArrayLayout
from poolcli.formats.tiff import ifds
from poolcli.formats.tiff.base_sink import IMAGEJ_TYPES, TiffSink
from poolcli.formats.tiff.ifds import LONG, Tag, encode_integers
from poolcli.model.boxes import Array
from poolcli.model.volume import VolumeMetadata


class _ContiguousSink(TiffSink):
    """Writes uncompressed pages of one strip each, in any order of boxes."""

    has_parallel_writes = True

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        super().__init__(output, volume, request)
        self.is_raw = not self._applies_scaling

    def start_output(self, fill: Array | None) -> BlockEncoder:
        path, stamp = self.stage_file()
        description, page_tags, first_page_tags = self._build_metadata(stamp)
        page_tags[Tag.ROWS_PER_STRIP] = encode_integers(LONG, self._lengths["Y"])
        page_count = prod(self._lengths.get(letter, 1) for letter in "TCZ")
        page_bytes = prod(self._lengths.get(letter, 1) for letter in "YXS") * self._dtype.itemsize
        prefers_single_ifd = not self._is_ome and self._dtype.name in IMAGEJ_TYPES
        with open(path, "r+b") as file:
            writer = ifds.StackWriter(file, page_count, page_bytes)
            offset = writer.write(description, page_tags, first_page_tags, prefers_single_ifd)
        layout = RawArrayLayout(path=path, offset=offset, shape=self.volume.shape, order=self.order, dtype=self._dtype)
        return self._add_scaling(layout.write_box)


def make_sink(output: Output, volume: VolumeMetadata, request: SinkRequest) -> FileSink:
    """Return the sink of a whole file, or of one level of an OME-TIFF pyramid."""
    if output.level is None and request.storage.compression in (None, "none"):
        return _ContiguousSink(output, volume, request)
    from poolcli.formats.tiff.segmented_sink import SegmentedSink

    return SegmentedSink(output, volume, request)
