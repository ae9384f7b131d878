"""Finds the world coordinate system of an OME-Zarr 0.6 image, and the matrix from its intrinsic system to that.

Coordinate systems are the nodes of a graph, and transformations are its edges. The world system is where the edges
from the intrinsic system end, unless the user selects one.
"""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.zarr.ome import SYSTEM_SEPARATOR, Json, make_field_error
from poolcli.formats.zarr.ome_axes import assign_names, normalize_axes
from poolcli.formats.zarr.ome_matrices import NonlinearTransformError, ReadParameters, build_matrix, parse_matrix
from poolcli.model.boxes import Array


class SystemId(NamedTuple):
    """A coordinate system: the normalized path of the group that defines it, and its name there."""

    group_path: str
    name: str


class Scope(NamedTuple):
    """An entry of `multiscales`, or a `scene`, in the group at the normalized `group_path`."""

    group_path: str
    metadata: Json
    read_parameters: ReadParameters

    def list_systems(self) -> dict[SystemId, list[Json]]:
        """Return the normalized axes of each coordinate system that the scope defines."""
        entries = self.metadata.get("coordinateSystems") or []
        has_names = isinstance(entries, list) and all(
            isinstance(entry, Mapping) and isinstance(entry.get("name"), str) for entry in entries
        )
        if not has_names or len({entry["name"] for entry in entries}) < len(entries):
            raise make_field_error("coordinateSystems", entries, "a list of objects with different names")
        return {SystemId(self.group_path, entry["name"]): _parse_system_axes(entry.get("axes")) for entry in entries}

    def parse_reference(self, transform: Json, field: str) -> SystemId:
        """Return the system that the `field` input or output of `transform` names. In drafts it is only a name."""
        reference = transform.get(field)
        if isinstance(reference, str):
            reference = {"name": reference}
        if not isinstance(reference, Mapping) or not isinstance(reference.get("name"), str):
            raise make_field_error(f"transform {field}", reference, "an object with the name of a coordinate system")
        group_path = posixpath.normpath(f"{self.group_path}/{reference.get('path') or ''}")
        return SystemId(group_path, reference["name"])

    def list_edges(self) -> list[_Edge]:
        """Return the transformations between coordinate systems."""
        return [
            _Edge(self.parse_reference(transform, "input"), self.parse_reference(transform, "output"), transform, self)
            for transform in _list_transforms(self.metadata)
        ]

    def find_intrinsic_system(self) -> SystemId:
        """Return the system into which the transformation of every level of the multiscale maps."""
        transforms = [transform for dataset in self.metadata["datasets"] for transform in _list_transforms(dataset)]
        outputs = {self.parse_reference(transform, "output") for transform in transforms}
        if len(outputs) != 1 or not outputs <= self.list_systems().keys():
            names = sorted(output.name for output in outputs)
            raise make_field_error("dataset outputs", names, "the same entry of coordinateSystems for every level")
        return outputs.pop()

    def get_intrinsic_axes(self) -> list[Json]:
        """Return the normalized axes of the intrinsic system of the multiscale."""
        return self.list_systems()[self.find_intrinsic_system()]


class _Edge(NamedTuple):
    input: SystemId
    output: SystemId
    transform: Json
    scope: Scope


class WorldMapping(NamedTuple):
    """A coordinate system, and the homogeneous matrix that maps the intrinsic coordinates of an image into it."""

    name: str
    axes: Sequence[Json]
    matrix: Array


def _list_transforms(owner: Json) -> list[Json]:
    transforms: Any = owner.get("coordinateTransformations") or []
    if not isinstance(transforms, list) or not all(isinstance(transform, Mapping) for transform in transforms):
        raise make_field_error("coordinateTransformations", transforms, "a list of objects")
    return transforms


def _parse_system_axes(entries: Any) -> list[Json]:
    """Return `entries` normalized. If all have the type array, they keep it whatever their names imply."""
    axes = normalize_axes(entries)
    if all(isinstance(entry, Mapping) and entry.get("type") == "array" for entry in entries):
        return [{**axis, "type": "array"} for axis in axes]
    return axes


def is_array_system(axes: Sequence[Json]) -> bool:
    """Return whether the normalized `axes` count array indices, and so have no physical meaning."""
    return all(axis["type"] == "array" for axis in axes)


class _SystemGraph:
    """The coordinate systems of `scopes`, with the transformations among them."""

    def __init__(self, scopes: Sequence[Scope]) -> None:
        self.systems = {system: axes for scope in scopes for system, axes in scope.list_systems().items()}
        group_paths = {scope.group_path for scope in scopes}
        self.edges: list[_Edge] = []
        self.external_edges: list[_Edge] = []  # with an end in another image
        for edge in (edge for scope in scopes for edge in scope.list_edges()):
            for system in (edge.input, edge.output):
                if system.group_path in group_paths and system not in self.systems:
                    raise make_field_error("transform input or output", system.name, "an entry of coordinateSystems")
            is_internal = edge.input in self.systems and edge.output in self.systems
            (self.edges if is_internal else self.external_edges).append(edge)

    def find_routes(self, start: SystemId) -> dict[SystemId, list[SystemId]]:
        """Return the shortest route, including both ends, from `start` to each system that is connected with it."""
        routes = {start: [start]}
        pending = [start]
        for system in pending:
            for neighbor in self._iter_neighbors(system):
                if neighbor not in routes:
                    routes[neighbor] = [*routes[system], neighbor]
                    pending.append(neighbor)
        return routes

    def _iter_neighbors(self, system: SystemId) -> Iterator[SystemId]:
        yield from (edge.output for edge in self.edges if edge.input == system)
        yield from (edge.input for edge in self.edges if edge.output == system)

    def compose_route(self, route: Sequence[SystemId]) -> WorldMapping:
        """Return the mapping from the first system of `route` to its last."""
        matrix = np.eye(len(self.systems[route[0]]) + 1)
        for source, target in pairwise(route):
            matrix = self._compute_matrix(source, target) @ matrix
        return WorldMapping(route[-1].name, self.systems[route[-1]], matrix)

    def _compute_matrix(self, source: SystemId, target: SystemId) -> Array:
        """Return the matrix of the edge from `source` to `target`, or else the inverse of the opposite edge."""
        forward_edges = [edge for edge in self.edges if (edge.input, edge.output) == (source, target)]
        edges = forward_edges or [edge for edge in self.edges if (edge.input, edge.output) == (target, source)]
        edge = edges[0]
        field = f"transform from {edge.input.name:.40} to {edge.output.name:.40}"
        if len(edges) > 1:
            raise make_field_error(f"{field} of types", [edge.transform.get("type") for edge in edges], "only one")
        matrix = parse_matrix(edge.transform, len(self.systems[edge.input]), edge.scope.read_parameters)
        output_rank = len(self.systems[edge.output])
        if len(matrix) - 1 != output_rank:
            expected = f"{output_rank} output axes, not {len(matrix) - 1}"
            raise make_field_error(f"{field} of type", edge.transform["type"], expected)
        if forward_edges:
            return matrix
        if np.linalg.matrix_rank(matrix[:-1, :-1]) < max(matrix.shape) - 1:
            raise make_field_error(f"{field} of type", edge.transform["type"], "an invertible one")
        return np.linalg.inv(matrix)


def _format_selection_hint(name: str) -> str:
    return f"append :/{SYSTEM_SEPARATOR}{name:.40} to the image's path"


def _select_route(graph: _SystemGraph, intrinsic: SystemId, selected_name: str | None) -> list[SystemId]:
    """Return the route to the system `selected_name`, by default to the only system at which routes end."""
    routes = graph.find_routes(intrinsic)
    if selected_name is not None:
        for system, route in routes.items():
            if system.name == selected_name:
                return route
        names = ", ".join(system.name for system in routes)
        raise PoolError(f"has no coordinate system {selected_name!r:.60} for this image; select one of {names:.200}")
    physical_routes = [route for system, route in routes.items() if not is_array_system(graph.systems[system])]
    intermediate_systems = {system for route in physical_routes for system in route[:-1]}
    end_routes = [route for route in physical_routes if route[-1] not in intermediate_systems]
    if len(end_routes) > 1:
        names = ", ".join(route[-1].name for route in end_routes)
        raise PoolError(
            f"maps its coordinate system {intrinsic.name:.40} into several others ({names:.200}); "
            f"to select one, {_format_selection_hint(end_routes[0][-1].name)}"
        )
    route = end_routes[0] if end_routes else [intrinsic]
    for edge in graph.external_edges:
        is_in_scene = edge.scope.group_path != intrinsic.group_path
        if is_in_scene and edge.input.group_path == route[-1].group_path == intrinsic.group_path:
            raise PoolError(
                f"is in an OME scene that maps it into the image {posixpath.basename(edge.output.group_path):.60}, "
                f"which poolcli does not apply; to read it as stored, {_format_selection_hint(route[-1].name)}"
            )
    return route


def find_world_mapping(image: Scope, scenes: Sequence[Scope], selected_name: str | None) -> WorldMapping | None:
    """Return the mapping of `image` into its world system, or None if that is its intrinsic system.

    `scenes` are those of the groups above it. `selected_name` is the system that the user named, if any.
    """
    graph = _SystemGraph([image, *scenes])
    intrinsic = image.find_intrinsic_system()
    route = _select_route(graph, intrinsic, selected_name)
    try:
        return graph.compose_route(route) if len(route) > 1 else None
    except NonlinearTransformError as error:
        raise PoolError(f"{error}; to read the image without it, {_format_selection_hint(intrinsic.name)}") from None


def find_label_mapping(
    labels: Scope, image: Scope, scenes: Sequence[Scope], selected_name: str | None
) -> WorldMapping | None:
    """Return the mapping of the label image `labels` into its own world system, or else into that of its `image`.

    Unless a transformation of `image` links the two, their intrinsic axes of the same name coincide.
    """
    intrinsic = labels.find_intrinsic_system()
    own_routes = _SystemGraph([labels]).find_routes(intrinsic)
    if len(own_routes) > 1 and selected_name in (None, *(system.name for system in own_routes)):
        return find_world_mapping(labels, (), selected_name)
    graph = _SystemGraph([labels, image])
    link_route = graph.find_routes(intrinsic).get(image.find_intrinsic_system())
    if selected_name == intrinsic.name and not link_route:
        return None
    image_mapping = find_world_mapping(image, scenes, selected_name)
    if link_route:
        link = graph.compose_route(link_route)
        # The image's `orientation` applies to the labels separately, with its own meaning of a translation.
        link = link._replace(axes=[{**axis, "orientation": None} for axis in link.axes])
        return image_mapping._replace(matrix=image_mapping.matrix @ link.matrix) if image_mapping else link
    if not image_mapping:
        return None
    image_axes = image.get_intrinsic_axes()
    if is_array_system(image_axes) and len(image_axes) == len(labels.get_intrinsic_axes()):
        return image_mapping
    image_names = assign_names(image_axes)
    label_names = assign_names(labels.get_intrinsic_axes())
    if not set(label_names) - {"t", "c"} <= set(image_names):
        raise make_field_error("label axes", label_names, f"axes of the image, which has {image_names}")
    name_matches = np.array([[image_name == name for name in label_names] for image_name in image_names], float)
    return image_mapping._replace(matrix=image_mapping.matrix @ build_matrix(name_matches))
