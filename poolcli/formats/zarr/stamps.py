"""The state of a stored array that its stamp covers, so that --update and --resume detect an edit."""

import json

from poolcli.formats.metadata.attributes import STAMP_KEY
from poolcli.formats.zarr import nodes, ome
from poolcli.storage.inputs import InputSnapshot, hash_unordered
from poolcli.storage.paths import is_url, join_path
from poolcli.storage.registry import get_store
from poolcli.storage.store import FileState, LocalStore


def hash_chunks(directory: str, includes_versions: bool = True) -> str:
    """Return a digest of the key and size of each chunk file of the array in `directory`.

    With `includes_versions`, it also covers their modification times, or in S3 their ETags.
    """
    is_remote = is_url(directory)

    def get_version(state: FileState) -> int:
        return state.inode if is_remote else state.modified

    store = get_store(directory) if is_remote else LocalStore(follow_links=True)
    return hash_unordered(
        (key, state.size, get_version(state) if includes_versions else None)
        for key, state in store.list_states(directory)
        if nodes.is_chunk_key(key)
    )


def serialize_metadata(store_path: str, array_path: str, image_path: str | None) -> str:
    """Return as JSON the metadata of the array at `array_path` without its stamp, and that of its OME image, if any.

    `array_path` and `image_path` are relative to `store_path`.
    """
    reader = nodes.open_store_reader(store_path, InputSnapshot())
    array = reader.open_node(join_path(store_path, array_path))
    array_metadata = array.metadata.to_dict()
    array_metadata["attributes"] = {name: value for name, value in array.attrs.items() if name != STAMP_KEY}
    image_metadata: ome.Json = {}
    if image_path is not None:
        image_metadata = ome.get_image_metadata(reader.open_node(join_path(store_path, image_path)).attrs)
    return json.dumps([array_metadata, dict(image_metadata)], sort_keys=True, default=str)
