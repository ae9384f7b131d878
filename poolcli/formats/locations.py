"""Locations of volumes: paths with dataset names, and output names from directories and templates."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from poolcli.errors import Option, PoolError, UsageError
from poolcli.formats.catalog import (
    FALLBACK_FORMAT,
    FORMATS,
    TIFF,
    WRITABLE_SUFFIXES_TEXT,
    ZARR,
    Format,
    detect_local_format,
)
from poolcli.storage.paths import (
    READ_SCHEMES,
    WRITTEN_SCHEMES,
    Url,
    check_scheme,
    decode_path,
    encode_name,
    get_parent,
    is_http_url,
    is_url,
    normalize_url,
    replace_path,
    split_origin,
)

if TYPE_CHECKING:
    from poolcli.storage.inputs import InputFile

LEVEL_PLACEHOLDER = "{level}"  # of a pyramid
_PARENT = "{parent}"
_PLACEHOLDER = re.compile(r"\{(parent|name|stem|dataset)\}")
_PATTERN_FIELD = re.compile(r"\{[tcz]\}")
_OPTION_WITH_VALUE = re.compile(r"(?s)(?P<option>--[\w-]+=|-[a-zA-Z])(?P<value>.*)")
_FORMAT_BY_SUFFIX = {suffix: file_format for file_format in FORMATS for suffix in file_format.suffixes}
_READ_SUFFIXES = "|".join(map(re.escape, _FORMAT_BY_SUFFIX))
_DATASET_SUFFIXES = "|".join(
    re.escape(suffix) for file_format in FORMATS if file_format.has_datasets for suffix in file_format.writable_suffixes
)
# The image is the store's root, or a group in it such as a plate's field A/1/0.
_LABEL_IMAGE_PATH = re.compile(r"(?is)(?P<store>.*\.zarr):?(?P<image>(?:/[^/:]+)*):?(?P<labels>/labels/[^/]+)/?")
# pathlib collapses the two slashes of a URL into one.
_URL_ARGUMENT = re.compile(
    r"(?is)\s*(?:(?P<scheme>[a-z][a-z0-9+.-]*)://|(?P<scheme_before_one_slash>https?|s3):/)(?P<remainder>.*)"
)
_URL_PATH_WITH_DATASET = re.compile(rf"(?is)(?P<path>.*(?:{_READ_SUFFIXES})/?):(?P<dataset>/.*|\w+)")
# A query has colons of its own, as in a time or a URL. Text with a parameter in it is never a dataset name.
_QUERY_WITH_DATASET = re.compile(r"(?P<query>.*?):(?P<dataset>/[^/&=][^&=]*)")


class Location(NamedTuple):
    """A file or directory, and optionally the name of a dataset in it."""

    path: str
    dataset: str | None = None

    def __str__(self) -> str:
        return str(self.path) if self.dataset is None else f"{self.path}:{self.dataset}"

    @property
    def name(self) -> str:
        """The last component of the path, without the percent-encoding of an HTTP URL."""
        return os.path.basename(decode_path(self.path).rstrip("/"))

    @property
    def suffix(self) -> str:
        """The format suffix that the path ends in, in lower case; empty if no format has it."""
        name = self.name.lower()
        return next((suffix for suffix in _FORMAT_BY_SUFFIX if name.endswith(suffix)), "")

    @property
    def format(self) -> Format | None:
        """The format that has `suffix`, if any."""
        return _FORMAT_BY_SUFFIX.get(self.suffix)

    @property
    def implied_codec(self) -> Literal["gzip", "zstd"] | None:
        """The codec with which `suffix` says that the whole file is compressed, if any."""
        if self.suffix.endswith(".zst"):
            return "zstd"
        return "gzip" if self.suffix.endswith((".gz", ".mgz")) else None

    @property
    def output_suffix(self) -> str:
        """The suffix of an output in the same format, or else in the closest writable format."""
        file_format = self.format or FALLBACK_FORMAT
        if not self.suffix and os.path.isdir(self.path):
            file_format = detect_local_format(self.path) or FALLBACK_FORMAT
        if self.suffix in file_format.writable_suffixes:
            return self.suffix
        return file_format.read_only_suffixes.get(self.suffix) or file_format.default_suffix

    @property
    def stem(self) -> str:
        """The file's name without its suffix."""
        if self.suffix:
            return self.name[: -len(self.suffix)]
        return self.name if os.path.isdir(self.path) else os.path.splitext(self.name)[0]


class PrefetchedLocation(Location):
    """A location that carries its open file, which is being decompressed, to the first reader that opens it."""

    file: InputFile | None = None

    def detach_file(self) -> InputFile | None:
        """Transfer ownership of the open file to the caller. Later calls return None."""
        file = self.file
        self.file = None
        return file

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, tuple(self)  # an open file cannot be pickled


def prefetch_input(location: Location) -> Location:
    """Start decoding `location` if it is a local .nii.gz or .nii.zst. Return the location to open in its place."""
    from poolcli.storage.inputs import InputFile

    if not (location.suffix in (".nii.gz", ".nii.zst") and os.path.isfile(location.path)):
        return location
    prefetched = PrefetchedLocation(*location)
    with suppress(OSError, PoolError):  # the reader opens the file again and reports the error
        prefetched.file = InputFile(location.path, may_be_gzip=True, may_be_zstd=True)
        if prefetched.file.is_gzip or prefetched.file.is_zstd:
            prefetched.file.stream.start_prefetch()
    return prefetched


class Output(NamedTuple):
    """One volume that a job writes."""

    location: Location
    level: int | None = None  # in a pyramid whose levels share the location
    is_last_level: bool = False
    label_image: str | None = None  # set for a label image that is written with the image at the location
    is_in_place: bool = False  # the location is the input, to which levels are added
    inherited_name: str | None = None  # the input's dataset, if the input has the same format

    @property
    def format(self) -> Format:
        """The format to write. Only a Zarr store to which levels are added can lack a known suffix."""
        return self.location.format or ZARR

    @property
    def has_planar_levels(self) -> bool:
        """Whether the location can contain a pyramid, but only one that is reduced in x and y alone."""
        return self.location.suffix in self.format.planar_pyramid_suffixes

    @property
    def adds_to_image(self) -> bool:
        """Whether the output is added to an existing OME image."""
        return self.is_in_place or (self.format.is_ome and self.location.dataset is not None)

    @property
    def is_ome_image(self) -> bool:
        """Whether the output is OME-Zarr because of its suffix, or because it is a level or a label image."""
        has_ome_suffix_or_level = self.location.suffix == ".ome.zarr" or self.level is not None
        return self.format.is_ome and (has_ome_suffix_or_level or self.adds_to_image or self.label_image is not None)


class ResourcePath(NamedTuple):
    """A resource that a job reads or replaces: a file, a directory with its content, or a part of a file."""

    path: str
    subpath: tuple[str, ...] = ()  # names within the file; a subpath includes everything below it
    is_link_target: bool = False  # an output replaces only a link to the resource


def parse_url(text: str) -> str:
    """Return `text` as a `Url` if it is a URL, and otherwise unchanged.

    A `:/dataset` that follows the query stays in the text of the result.
    """
    match = _URL_ARGUMENT.fullmatch(text)
    if isinstance(text, Url) or not match or (not is_url(text) and os.path.lexists(text)):
        return text
    scheme = match["scheme"] or match["scheme_before_one_slash"]
    url = Url.from_text(f"{scheme}://{match['remainder']}")
    query_match = _QUERY_WITH_DATASET.fullmatch(url.query)
    if query_match and Location(url).suffix:
        url.query = query_match["query"]
        return replace_path(url, f"{url}:{query_match['dataset']}")
    return url


def parse_path_argument(path: object) -> str:
    """Return a path argument as text, which is a `Url` for a URL."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected one path, not {type(path).__name__}")
    return parse_url(os.fsdecode(path))


def has_pattern_fields(path: str) -> bool:
    """Return whether `path` has a field of a file pattern: {t}, {c} or {z}."""
    return bool(_PATTERN_FIELD.search(path))


def _is_file_pattern(path: str) -> bool:
    return has_pattern_fields(path) and not is_url(path) and not os.path.lexists(path)


def _validate_url(text: str, allowed_schemes: tuple[str, ...]) -> None:
    if text.lower().startswith("precomputed://"):
        raise UsageError("Neuroglancer precomputed is not read or written; copy it to or from Zarr with tensorstore")
    check_scheme(text, allowed_schemes)
    if isinstance(text, Url) and text.credentials and not is_http_url(text):
        raise UsageError(f"{text} takes no credentials in its URL; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")


def parse_url_arguments(arguments: Sequence[str]) -> list[str]:
    """Return the command-line `arguments` with each URL parsed, so that no usage error can echo its secrets."""
    parsed: list[str] = []
    for argument in arguments:
        match = _OPTION_WITH_VALUE.fullmatch(argument)
        if match and isinstance(value := parse_url(match["value"]), Url):
            parsed += [match["option"].removesuffix("="), value]
        else:
            parsed.append(parse_url(argument))
    return parsed


def parse_input_location(path: str | os.PathLike[str]) -> Location:
    """Parse an input. In a local path, a colon starts a dataset name only if the text before it exists."""
    text = parse_path_argument(path)
    _validate_url(text, READ_SCHEMES)
    if is_url(text):
        origin, url_path = split_origin(text)
        match = _URL_PATH_WITH_DATASET.fullmatch(url_path)
        url = replace_path(text, f"{origin}/{match['path'] if match else url_path}".rstrip("/"))
        if origin.endswith("://"):
            raise UsageError(f"a URL has no host or bucket after {origin}")
        return Location(url, match["dataset"] if match else None)
    if not os.path.lexists(text):
        for colon in reversed(list(re.finditer(":", text))):
            file_path = text[: colon.start()]
            dataset = text[colon.end() :]
            if os.path.isfile(file_path):
                return Location(file_path, _decode_dataset_name(dataset) or None)
            if os.path.isdir(file_path):
                return Location(file_path, dataset or None)
    return Location(text)


def _decode_dataset_name(text: str) -> str:
    """Decode as UTF-8 the bytes of an argument that the locale could not, since files store names as UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _is_directory(template: str) -> bool:
    """Return whether the output name `template` is a directory for outputs."""
    if _split_dataset(template)[1]:
        return False
    if template.endswith("/"):
        named_format = Location(template).format
        return not (named_format and named_format.is_directory)
    return not Location(template).suffix and os.path.isdir(template)


def is_per_input_template(template: str) -> bool:
    """Return whether `template` gives each input a different output name."""
    return _is_directory(template) or bool(_PLACEHOLDER.search(template))


def _get_placeholder_values(template: str, source: Location) -> dict[str, str]:
    parent = os.path.dirname(decode_path(source.path).rstrip("/"))
    is_pattern = _is_file_pattern(source.path)
    while is_pattern and _is_file_pattern(parent):  # up to the directory that contains all of its files
        parent = os.path.dirname(parent)
    if not template.startswith(_PARENT):  # {parent} must not lead out of the directory that precedes it
        parent = "/".join(part for part in os.path.normpath(parent).split("/") if part not in ("", ".."))
    dataset = re.sub(r"[/\s]+", "_", (source.dataset or "").strip("/")).lstrip(".")
    values = {"parent": parent or ".", "name": source.name, "stem": source.stem}
    if is_pattern:  # its fields are not part of any name
        values["stem"] = _PATTERN_FIELD.sub("", source.stem) or os.path.basename(os.path.abspath(parent))
        values["name"] = values["stem"] + source.name.removeprefix(source.stem)
    return values | {"dataset": dataset}


def _parse_template(template: str, source: Location) -> str:
    """Return `template`, as a `Url` if it is a URL or starts with the {parent} of one.

    In the second case it has the credentials of `source`, and its query unless it has one of its own.
    """
    if not (template.startswith(_PARENT) and isinstance(source.path, Url)):
        return parse_url(template)
    parent = get_parent(source.path) or source.path
    origin = split_origin(parent)[0]
    url = Url.from_text(parse_url(parent + template.removeprefix(_PARENT)))
    if split_origin(url)[0] == origin:
        url.credentials = source.path.credentials
        url.query = url.query or source.path.query
    return url


def _replace_placeholders(template: str, values: Mapping[str, str], encode: Callable[[str], str] = str) -> str:
    return _PLACEHOLDER.sub(lambda match: encode(values[match[1]]), template)


def expand_template(template: str, source: Location) -> str:
    """Return the name of the file that `template` selects for the input `source`. An existing name is literal."""
    template = parse_url(template)
    if not is_url(template) and os.path.lexists(parse_input_location(template).path):
        return template
    template = _parse_template(template, source)
    may_be_pattern = Location(template).format is TIFF
    _validate_placeholders(template, source, _PATTERN_FIELD.findall(template) if may_be_pattern else ())
    values = _get_placeholder_values(template, source)
    if not isinstance(template, Url):
        return _replace_placeholders(template, values)
    from urllib.parse import quote

    path, dataset = parse_input_location(template)
    text = _replace_placeholders(path, values, partial(encode_name, path))
    url = Url(text if dataset is None else f"{text}:{_replace_placeholders(dataset, values)}")
    url.credentials = template.credentials
    url.query = _replace_placeholders(template.query, values, partial(quote, errors="surrogateescape"))
    return url


def resolve_table_path(template: str, source: Location) -> str:
    """Return the path of the table that receives the rows of the input `source`."""
    check_scheme(_parse_template(template, source))
    if not template.lower().endswith((".tsv", ".csv")):
        raise UsageError(f"cannot tell what kind of table to write to {template}; end it in .tsv or .csv")
    return expand_template(template, source)


def resolve_output_location(template: str, source: Location, job_placeholders: Collection[str] = ()) -> Location:
    """Return the output that `template` names for the input `source`. The job fills in `job_placeholders`."""
    template = _parse_template(template, source)
    _validate_url(template, WRITTEN_SCHEMES)
    _validate_placeholders(template, source, job_placeholders)
    values = _get_placeholder_values(template, source)
    if _is_directory(template):
        if source.suffix != source.output_suffix:
            values["name"] = values["stem"] + source.output_suffix
        template = os.path.join(template, "{name}")
    # Split before substituting, so that a colon in a file name cannot start a dataset name.
    path, dataset = (_replace_placeholders(part, values) for part in _split_dataset(template))
    dataset = "/".join(part for part in dataset.split("/") if part not in ("", "."))
    if dataset.endswith("/.."):
        raise UsageError(f"{template} ends in .., which names nothing to write")
    if is_url(path):
        check_scheme(path, WRITTEN_SCHEMES)
        path = normalize_url(path)
        origin, key = split_origin(path)
        if origin.endswith("://") or not key:
            raise UsageError(f"{template} lacks a bucket or a key; expected s3://BUCKET/NAME.zarr")
    location = Location(path.rstrip("/"), "/" + _decode_dataset_name(dataset) if dataset else None)
    if dataset.startswith("labels/") and not location.suffix:  # of an image within a store
        return location
    if not location.format or location.suffix not in location.format.writable_suffixes:
        raise UsageError(
            f"cannot tell what format to write to {path}; end it in {WRITABLE_SUFFIXES_TEXT}, or in / for a directory"
        )
    if is_url(path) and not location.format.is_ome:
        raise UsageError(t"only Zarr is written to s3://; end {Option('output')} in .zarr or .ome.zarr, or give a path")
    return location


def _validate_placeholders(template: str, source: Location, job_placeholders: Collection[str]) -> None:
    for match in re.finditer(r"\{\w+\}", template):
        # Braces are literal in a name that exists already, or that the input has too.
        enclosing_path = template[: match.end()] + template[match.end() :].partition("/")[0]
        if _PLACEHOLDER.match(match[0]) or match[0] in job_placeholders or os.path.exists(enclosing_path):
            continue
        is_field = has_pattern_fields(match[0])
        if match[0] in source.path and not (is_field and _is_file_pattern(source.path)):
            continue
        cause = f"the unknown placeholder {match[0]}"
        if is_field:
            cause += ", which is a field only in a TIFF input, since an output is one file"
        raise UsageError(f"{template} has {cause}; use {{stem}}, {{name}}, {{parent}} or {{dataset}}")


def _split_dataset(text: str) -> tuple[str, str]:
    """Split an output name into its path and its dataset name, which may be empty."""
    match = _LABEL_IMAGE_PATH.fullmatch(text)
    # Deeper in a store, a name with a format's suffix is a file in a directory that happens to be called labels.
    if match and (re.fullmatch(r"(/\d+)?", match["image"]) or not Location(text).suffix):
        return match["store"] + match["image"], match["labels"]
    match = re.fullmatch(f"(?is)(.*?(?:{_DATASET_SUFFIXES})):(/.*)", text)
    if not match and not Location(text).suffix:
        match = re.fullmatch(f"(?is)(.*?(?:{_DATASET_SUFFIXES})):(.*)", text)
    return (match[1], match[2]) if match else (text, "")
