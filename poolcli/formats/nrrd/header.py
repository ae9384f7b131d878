"""NRRD's header fields, with the keys of 3D Slicer's segmentations and diffusion-weighted images.

pynrrd's parser is not used, since it takes a field in another letter case for a key, and rejects blanks in vectors.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats import text
from poolcli.formats.metadata.affines import MAX_COORDINATE, format_numbers
from poolcli.formats.metadata.attributes import get_label_color
from poolcli.formats.text import MAX_HEADER_BYTES, make_field_error, parse_integer, parse_list
from poolcli.model.boxes import Array, DType
from poolcli.model.volume import MAX_RANK
from poolcli.storage.inputs import InputFile

# NRRD's name for each NumPy type.
TYPE_NAMES = {
    **{name: name for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")},
    "float32": "float",
    "float64": "double",
}
_C_TYPE_BITS = {"char": 8, "short": 16, "int": 32, "longlong": 64}
_ENCODINGS = {
    **{name: name for name in ("raw", "gzip", "bzip2", "hex", "ascii")},
    "gz": "gzip",
    "bz2": "bzip2",
    "text": "ascii",
    "txt": "ascii",
}
_REQUIRED_FIELDS = ("type", "dimension", "sizes", "encoding")
_OPTIONAL_FIELDS = (
    *("endian", "data file", "line skip", "byte skip", "old min", "old max", "sample units"),
    *("space", "space dimension", "space units", "space origin", "space directions", "measurement frame"),
    *("spacings", "axis mins", "axis maxs", "centerings", "labels", "units", "kinds"),
)
# Other keys are not retained: they may describe the patient, or the grid of the source.
_RETAINED_KEY_PREFIXES = ("Segment", "DWMRI_", "modality", "poolcli")
_MAX_KEY_COUNT = 400_000  # six for each 16-bit label; they fit under the smallest memory cap
_BYTES_PER_KEY = 400  # of a dictionary entry and its two strings, in the source and again in the sink
_VECTOR = re.compile(r"\(([^()]*)\)|none", re.IGNORECASE)
_STRING = re.compile(r'"((?:\\"|[^"])*)"|(\S+)')

type Segment = dict[str, str]  # escaped values by property name, such as Name or Layer

_SEGMENT_KEY = re.compile(r"Segment([0-9]{1,9})_(\w+)")
_REPRESENTATION_KEYS = ("Segmentation_MasterRepresentation", "Segmentation_SourceRepresentation")

_VOLUME_KEY = re.compile(r"DWMRI_(gradient|B-matrix|NEX|skip)_([0-9]{1,9})")
_B_VALUE_KEY = "DWMRI_b-value"
_COMPONENT_COUNTS = {"gradient": 3, "B-matrix": 6}
_B_MATRIX_WEIGHTS = (1, 2, 2, 1, 2, 1)  # how often xx, xy, xz, yy, yz and zz occur in the symmetric matrix
_SAME_SHELL_TOLERANCE = 1e-3  # relative; covers unit vectors that were rounded


def _normalize_field_name(name: str) -> str:
    """Reduce the spellings of a field's name, such as Axis Mins and axismins, to one."""
    return re.sub(r"[\s_-]", "", name.lower()).removesuffix("s")


_FIELD_NAMES = {_normalize_field_name(name): name for name in (*_REQUIRED_FIELDS, *_OPTIONAL_FIELDS)}
_FIELD_NAMES["center"] = "centerings"


class Header(NamedTuple):
    """The text of a header's fields and key/value pairs."""

    fields: Mapping[str, str]  # by canonical name
    keys: Mapping[str, str]  # the values are still escaped
    byte_count: int

    @property
    def resident_bytes(self) -> int:
        """An upper bound of the memory that the header and its copy in an output take."""
        return _BYTES_PER_KEY * len(self.keys) + 2 * self.byte_count

    @property
    def dimension(self) -> int:
        """The number of axes."""
        dimension = self.parse_integer("dimension", minimum=1)
        if dimension > MAX_RANK:
            raise self.make_error("dimension", f"at most {MAX_RANK}")
        return dimension

    def make_error(self, name: str, expected: str) -> PoolError:
        """Return the error for the field `name`, which is not what `expected` describes."""
        return make_field_error(name, self.fields.get(name, ""), expected)

    def parse_integer(self, name: str, minimum: int) -> int:
        """Return the integer field `name`, or 0 if it is absent."""
        expected = f"an integer of at least {minimum}"
        values = parse_list(name, self.fields.get(name, "0"), parse_integer, expected)
        if len(values) != 1 or not minimum <= values[0] < 2**63:
            raise self.make_error(name, expected)
        return values[0]

    def parse_sizes(self) -> list[int]:
        """Return the length of each axis, from the fastest to the slowest."""
        expected = "a positive integer for each axis"
        sizes = parse_list("sizes", self.fields["sizes"], parse_integer, expected)
        if not sizes or min(sizes) < 1 or math.prod(sizes) >= 2**63:
            raise self.make_error("sizes", expected)
        return self._fill_axes("sizes", sizes, 1)

    def parse_axis_numbers(self, name: str) -> list[float]:
        """Return the number of each axis in the field `name`. NaN is an unknown one."""
        expected = "a finite number or nan for each axis"
        numbers = parse_list(name, self.fields.get(name, ""), float, expected)
        if any(abs(number) >= MAX_COORDINATE for number in numbers):
            raise self.make_error(name, expected)
        return self._fill_axes(name, numbers, math.nan)

    def parse_strings(self, name: str) -> list[str]:
        """Return the words or quoted strings in the field `name`."""
        matches = _STRING.findall(self.fields.get(name, ""))
        return [word or quoted.replace('\\"', '"') for quoted, word in matches]

    def parse_axis_strings(self, name: str) -> list[str]:
        """Return the string of each axis in the field `name`. They are empty if it is absent."""
        return self._fill_axes(name, self.parse_strings(name), "")

    def parse_vectors(self, name: str) -> list[Array | None]:
        """Return the vectors in the field `name`, which have equal lengths. None stands for `none` and for NaNs."""
        text = self.fields.get(name, "")
        error = self.make_error(name, "vectors of equally many finite numbers, such as (1,0,0), or none")
        if _VECTOR.sub("", text).strip():
            raise error
        try:
            vectors = [np.array(match.split(",") if match else ["nan"], float) for match in _VECTOR.findall(text)]
        except ValueError:
            raise error from None
        known = [vector for vector in vectors if not np.isnan(vector).all()]
        if len(set(map(len, known))) > 1 or not (np.abs(known) < MAX_COORDINATE).all():
            raise error
        return [None if np.isnan(vector).all() else vector for vector in vectors]

    def parse_directions(self) -> dict[int, Array]:
        """Return the space direction of each axis that has one, by axis index."""
        vectors = self._fill_axes("space directions", self.parse_vectors("space directions"), None)
        return {index: vector for index, vector in enumerate(vectors) if vector is not None}

    def _fill_axes[Item](self, name: str, items: list[Item], default: Item) -> list[Item]:
        """Return `items` if there is one for each axis, or `default` for each axis if there are none."""
        if items and len(items) != self.dimension:
            raise self.make_error(name, f"{self.dimension} items, one for each axis")
        return items or [default] * self.dimension

    def parse_encoding(self) -> str:
        """Return raw, gzip, bzip2, hex or ascii."""
        if (encoding := _ENCODINGS.get(self.fields["encoding"].lower())) is None:
            raise self.make_error("encoding", "raw, gzip, bzip2, hex or ascii")
        return encoding

    def parse_dtype(self) -> DType:
        """Return the type of the voxels, in the file's byte order."""
        name = "".join(self.fields["type"].lower().split()).removesuffix("_t")
        if match := re.fullmatch(r"(u|unsigned|signed)?(char|short|int|longlong)(?:int)?", name):
            prefix = "uint" if match[1] in ("u", "unsigned") else "int"
            name = f"{prefix}{_C_TYPE_BITS[match[2]]}"
        numpy_names = {nrrd_name: numpy_name for numpy_name, nrrd_name in TYPE_NAMES.items()}
        if name not in numpy_names:
            raise self.make_error("type", "an integer type, float or double")
        dtype = np.dtype(numpy_names[name])
        if dtype.itemsize == 1 or self.parse_encoding() == "ascii":
            return dtype
        endian = self.fields.get("endian", "").lower()
        if endian not in ("little", "big"):
            raise self.make_error("endian", "little or big")
        return dtype.newbyteorder("<" if endian == "little" else ">")


def read_header(input_file: InputFile) -> Header:
    """Read the header at the start of a file."""
    lines = text.read_lines(input_file)
    magic, byte_count = next(lines, ("", 0))
    _validate_magic(magic.strip())
    fields: dict[str, str] = {}
    keys: dict[str, str] = {}
    for line_number, (line, byte_count) in enumerate(lines, 2):  # noqa: B007
        if not line.strip():
            break
        if line.lstrip().startswith("#"):
            continue
        name, colon, value = line.partition(":")
        if not colon:
            raise PoolError(f"line {line_number} of its NRRD header has no colon; expected 'field: value'; correct it")
        field_name = None if value.startswith("=") else _FIELD_NAMES.get(_normalize_field_name(name[:100]))
        value = value.removeprefix("=").strip()
        if field_name:
            text.validate_field_length(field_name, value)
            if fields.setdefault(field_name, value) != value:
                raise make_field_error(field_name, value, "the field only once")
            if field_name == "data file" and value.split()[:1] == ["LIST"]:  # file names follow
                break
        elif name.strip().startswith(_RETAINED_KEY_PREFIXES):
            keys[name.strip()] = value
            _validate_key_count(keys)
    if missing := [name for name in _REQUIRED_FIELDS if name not in fields]:
        raise PoolError(f"has a corrupt or truncated NRRD header: it lacks {', '.join(missing)}; copy it again")
    return Header(fields, keys, byte_count)


def _validate_key_count(keys: Mapping[str, str]) -> None:
    if len(keys) > _MAX_KEY_COUNT:
        raise PoolError(f"its NRRD header exceeds the limit of {_MAX_KEY_COUNT:,} keys; use fewer segments, or .h5")


def _validate_magic(magic: str) -> None:
    if not magic.startswith("NRRD"):
        raise PoolError("is not an NRRD file: it does not start with NRRD; check its suffix")
    if not re.fullmatch(r"NRRD(000[1-5]|00\.01)", magic):
        raise PoolError(
            f"starts with {magic[:9]!r}; expected a version from NRRD0001 to NRRD0005 and a line feed; "
            "save it again in 3D Slicer"
        )


def escape_value(text: str) -> str:
    """Return `text` as the value of a key, with backslashes and line feeds escaped."""
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def unescape_value(value: str) -> str:
    """Invert `escape_value`."""
    return re.sub(r"\\([n\\])", lambda match: "\n" if match[1] == "n" else "\\", value)


def quote_string(text: str) -> str:
    """Return `text` as an item of a field that lists quoted strings."""
    escaped = text.rstrip("\\").replace('"', '\\"')  # a last backslash would escape the closing quote
    return f'"{escaped}"'


def format_header(fields: Mapping[str, str], keys: Mapping[str, str]) -> bytes:
    """Encode a header. Control characters become blanks, so that no value can end its line."""
    _validate_key_count(keys)
    lines = ["NRRD0005"]
    lines += [f"{name}: {value}" for name, value in fields.items()]
    lines += [f"{name}:={value}" for name, value in keys.items()]
    control_character = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
    text = "".join(control_character.sub(" ", line) + "\n" for line in [*lines, ""])
    encoded = text.encode(errors="replace")
    if len(encoded) >= MAX_HEADER_BYTES:
        raise PoolError(f"its NRRD header would have {len(encoded):,} bytes, and the limit is 16M; write .h5")
    return encoded


def is_segmentation(keys: Mapping[str, str]) -> bool:
    """Return whether a header's `keys` declare a segmentation."""
    return any(name in keys for name in _REPRESENTATION_KEYS)


def _parse_segments(keys: Mapping[str, str]) -> dict[int, Segment]:
    segments: dict[int, Segment] = {}
    for name, value in keys.items():
        if match := _SEGMENT_KEY.fullmatch(name):
            segments.setdefault(int(match[1]), {})[match[2]] = value
    return dict(sorted(segments.items()))


def _parse_integer_key(keys: Mapping[str, str], name: str, default: int) -> int:
    try:
        return parse_integer(keys[name]) if name in keys else default
    except ValueError:
        raise make_field_error(name, keys[name], "an integer") from None


def parse_label_names(keys: Mapping[str, str]) -> dict[int, str]:
    """Return the name of each label. A value that several layers use gets the names of all its segments."""
    names: dict[int, list[str]] = {}
    for key, value in keys.items():
        if (match := _SEGMENT_KEY.fullmatch(key)) and match[2] == "Name":
            label = _parse_integer_key(keys, f"Segment{match[1]}_LabelValue", default=1)
            names.setdefault(label, []).append(unescape_value(value))
    return {label: " | ".join(segment_names) for label, segment_names in names.items()}


def parse_layer_names(keys: Mapping[str, str], layer_count: int) -> list[dict[int, str]]:
    """Return the name of each label in each of `layer_count` layers, or no layers if the first has all segments."""
    names: dict[int, dict[int, str]] = {}
    for number, segment in _parse_segments(keys).items():
        label = _parse_integer_key(keys, f"Segment{number}_LabelValue", default=1)
        names.setdefault(_parse_layer(keys, number), {})[label] = unescape_value(segment.get("Name", ""))
    if names.keys() <= {0} or not 1 < layer_count <= _MAX_KEY_COUNT:
        return []
    return [names.get(layer, {}) for layer in range(layer_count)]


def _parse_layer(keys: Mapping[str, str], segment_number: int) -> int:
    # Files without this key have a layer for each segment.
    return _parse_integer_key(keys, f"Segment{segment_number}_Layer", default=segment_number)


def select_segments(keys: Mapping[str, str], layers: range | None) -> list[Segment]:
    """Return the segments of `keys` that are in `layers`, with the layers counted from its start. None selects all."""
    selected = []
    for number, segment in _parse_segments(keys).items():
        if layers is not None:
            layer = _parse_layer(keys, number)
            if layer not in layers:
                continue
            if "Layer" in segment:
                segment["Layer"] = str(layer - layers.start)
        selected.append(segment)
    return selected


def build_segments(label_names: Mapping[int, str]) -> list[Segment]:
    """Return a segment in layer 0 for each label of `label_names` but the background."""
    return [
        {
            "Color": format_numbers(np.round(get_label_color(label), 3)),
            "ID": f"Segment_{label}",
            "LabelValue": str(label),
            "Layer": "0",
            "Name": escape_value(name),
        }
        for label, name in label_names.items()
        if label
    ]


def format_segments(segments: Sequence[Segment], spatial_shape: Sequence[int]) -> dict[str, str]:
    """Return the keys of `segments`. Their bounding boxes are unknown, so each extent is all of `spatial_shape`."""
    extent = " ".join(f"0 {length - 1}" for length in spatial_shape)
    keys = {}
    for number, segment in enumerate(segments):
        for name, value in sorted({**segment, "Extent": extent}.items()):
            keys[f"Segment{number}_{name}"] = value
    keys[_REPRESENTATION_KEYS[0]] = "Binary labelmap"
    keys["Segmentation_ContainedRepresentationNames"] = "Binary labelmap|"
    return keys


def select_diffusion_keys(keys: Mapping[str, str], volumes: range, volume_count: int) -> dict[str, str]:
    """Return the diffusion keys of an output that has `volumes` of the source's `volume_count` volumes."""
    diffusion_keys = {name: value for name, value in keys.items() if name.startswith(("DWMRI_", "modality"))}
    tables: dict[str, dict[int, str]] = {}
    selected = {}
    for name, value in diffusion_keys.items():
        if match := _VOLUME_KEY.fullmatch(name):
            tables.setdefault(match[1], {})[int(match[2])] = value
        else:
            selected[name] = value
    if len(volumes) == volume_count or not tables.keys() & _COMPONENT_COUNTS:
        return diffusion_keys
    kind = "gradient" if "gradient" in tables else "B-matrix"
    rows = _parse_rows(kind, tables[kind], tables.get("NEX", {}), volume_count)
    selected_rows = rows[volumes.start : volumes.stop]
    # Some readers take the b-value for that of a unit gradient, and others for that of the longest one.
    # Scaling the longest selected gradient to the source's longest keeps each volume's b-value for both.
    ratio = _compute_max_weighting(kind, selected_rows) / (_compute_max_weighting(kind, rows) or 1)
    if ratio and not math.isclose(ratio, 1, rel_tol=_SAME_SHELL_TOLERANCE) and _B_VALUE_KEY in selected:
        selected_rows = selected_rows / (math.sqrt(ratio) if kind == "gradient" else ratio)
        selected[_B_VALUE_KEY] = format_numbers(ratio * _parse_numbers(_B_VALUE_KEY, selected[_B_VALUE_KEY], 1))
    for index, row in enumerate(selected_rows):
        selected[f"DWMRI_{kind}_{index:04}"] = format_numbers(row)
    for index, value in tables.get("skip", {}).items():
        if index in volumes:
            selected[f"DWMRI_skip_{index - volumes.start:04}"] = value
    return selected


def _parse_numbers(name: str, value: str, count: int) -> Array:
    expected = f"{count} finite numbers"
    numbers = np.array(parse_list(name, value, float, expected))
    if len(numbers) != count or not (abs(numbers) < MAX_COORDINATE).all():
        raise make_field_error(name, value, expected)
    return numbers


def _parse_rows(kind: str, values: Mapping[int, str], repeats: Mapping[int, str], volume_count: int) -> Array:
    """Return the gradient or B-matrix of each volume. `repeats` says how many volumes share one of `values`."""
    rows: list[Array] = []
    while (index := len(rows)) < volume_count:
        name = f"DWMRI_{kind}_{index:04}"
        if index not in values:
            raise PoolError(
                t"the input lacks {name}, so {Option('select')} cannot keep its gradients; correct its header"
            )
        row = _parse_numbers(name, values[index], _COMPONENT_COUNTS[kind])
        repeat_counts = parse_list(f"DWMRI_NEX_{index:04}", repeats.get(index, "1"), parse_integer, "an integer")
        rows += [row] * min(max([1, *repeat_counts]), volume_count - index)
    return np.array(rows)


def _compute_max_weighting(kind: str, rows: Array) -> float:
    """Return the largest diffusion weighting among `rows`: a squared gradient length, or a B-matrix norm."""
    if kind == "gradient":
        return float((rows**2).sum(axis=1).max())
    return float(np.sqrt(rows**2 @ _B_MATRIX_WEIGHTS).max())
