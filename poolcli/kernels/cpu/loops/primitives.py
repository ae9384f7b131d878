"""Building blocks of the passes: loading voxels as states, merging states, and calling a bytecode value map."""

from typing import Any

from poolcli.kernels import abi
from poolcli.kernels.abi import PassSpec, get_byte_size
from poolcli.kernels.arithmetic import reducers
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import get_bytecode_record, get_call_record, inlined, invoke_kernel
from poolcli.kernels.cpu.jit.memory import (
    HAS_MASK_REGISTERS,
    RecordReader,
    load_lanes,
    load_masked,
    load_prefix,
    zero_outside_range,
)
from poolcli.kernels.cpu.jit.vectors import make_constant, make_constant_vector


class PassPrimitives:
    """The vector operations of the pass `spec`. Every method runs at compile time and emits instructions."""

    def __init__(self, spec: PassSpec) -> None:
        self.spec = spec
        # Scratch buffers are padded at both ends, so a full load is safe where masked loads are slow.
        self._loads_full_vectors = spec.from_scratch and not HAS_MASK_REGISTERS

    def get_empty_state(self) -> Lanes:
        """Return a vector of empty states."""
        return make_constant(0, self.spec.state, self.spec.lanes)

    def merge(self, call: RecordReader, first: Lanes | None, second: Lanes) -> Lanes:
        """Merge two vectors of states. Return `second` if `first` is None."""
        constants = RecordReader(call.constants, abi.CONSTANTS)
        return second if first is None else reducers.MERGES[self.spec.merge](first, second, constants)

    def get_mask_address(self, call: RecordReader, address: Lanes) -> Lanes:
        """Return the address of the mask byte of the voxel at `address`."""
        return (address >> get_byte_size(self.spec.source).bit_length() - 1) + call.mask

    def map_values(self, call: RecordReader, values: Lanes, mask: Lanes | None) -> Lanes:
        """Map `values` to states, without the tap transform."""
        spec = self.spec
        constants = RecordReader(call.constants, abi.CONSTANTS)
        addresses = (
            constants.match_values + n * get_byte_size(spec.source)
            for n in range(spec.ignored_count + spec.label_count)
        )
        match_values = [load_lanes(address, spec.source, invariant=True) for address in addresses]
        return reducers.map_values(values, spec, constants, match_values, mask)

    def compute_states(self, call: RecordReader, values: Lanes, mask: Lanes | None, voxel: Lanes, edge: Lanes) -> Lanes:
        """Map `values` to states and apply the tap transform.

        `voxel` is the first lane's index on the reduced axis, and `edge` is the start of its window.
        """
        spec = self.spec
        state = self.map_values(call, values, mask)
        if not spec.tap_transform:
            return state
        offsets = make_constant_vector([lane // (spec.channels or spec.lanes) for lane in range(spec.lanes)], "i64")
        position = reducers.TapPosition(RecordReader(call.axis, abi.AXIS), call.origin, voxel, offsets, edge)
        return reducers.TAP_TRANSFORMS[spec.tap_transform](state, position)

    def load_states(self, call: RecordReader, address: Lanes, stop: Lanes | None, voxel: Lanes, edge: Lanes) -> Lanes:
        """Load the vector at `address` as states. Lanes from `stop` on are undefined."""
        values = load_prefix(address, self.spec.source, self.spec.lanes, None if self._loads_full_vectors else stop)
        mask = (
            load_prefix(self.get_mask_address(call, address), "u8", self.spec.lanes, stop) if self.spec.masked else None
        )
        return self.compute_states(call, values, mask, voxel, edge)

    def load_partial_states(
        self, call: RecordReader, address: Lanes, start: Lanes | int, stop: Lanes, voxel: Lanes, edge: Lanes
    ) -> Lanes:
        """Load the lanes [start, stop) at `address` as states. The other lanes get the empty state."""
        spec = self.spec
        if self._loads_full_vectors:
            has_active_lane = (stop > 0) & (stop.coerce_operand(start) < spec.lanes)
            values = load_lanes(select(has_active_lane, address, call.scratch), spec.source, spec.lanes)
        else:
            values = load_masked(address, spec.source, spec.lanes, start, stop)
        mask = load_masked(self.get_mask_address(call, address), "u8", spec.lanes, start, stop) if spec.masked else None
        state = self.compute_states(call, values, mask, voxel, edge)
        is_zeroed = not (spec.value_map or spec.tap_transform or self._loads_full_vectors)
        return state if is_zeroed else zero_outside_range(start, stop, state)

    def load_row_states(self, call: RecordReader, row: Lanes, voxel: Lanes, length: Lanes | None) -> Lanes:
        """Load states from index `voxel` of `row`. If `length` is given, lanes may lie outside [0, length)."""
        channels = self.spec.channels
        zero_edge = make_constant(0, "i64")
        address = row + voxel * (channels * get_byte_size(self.spec.source))
        if length is None:
            return self.load_states(call, address, None, voxel, zero_edge)
        return self.load_partial_states(call, address, voxel * -channels, (length - voxel) * channels, voxel, zero_edge)


def get_strip_length(spec: PassSpec) -> int:
    """Return the maximum number of elements per row that one bytecode call maps to states."""
    return abi.MAPPED_STRIP_BYTES // get_byte_size(spec.state)


def make_strip_mapper(spec: PassSpec) -> Any:
    """Return map_strip(), which maps `length` elements from `start` in each of `row_count` rows, using bytecode.

    map_strip() returns the address of the states, whose rows are contiguous. General passes map one strip at a time, so
    that no buffer grows with the window.
    """
    state_size = get_byte_size(spec.state)

    def map_strip(call: Any, source: int, start: int, length: int, row_count: int, row_stride: int) -> Any:
        map_call = get_call_record(call.workspace, 0)
        bytecode = call.bytecode
        workspace = call.workspace
        map_call.bytecode = bytecode
        map_call.workspace = workspace
        map_call.row_count = row_count
        map_call.run_length = length
        map_call.source = source + start * call.source_size
        map_call.source_row_stride = row_stride
        map_call.source_size, map_call.mask = call.source_size, call.mask
        map_call.target = call.workspace + abi.MAPPED_OFFSET
        map_call.target_row_stride = length * state_size
        invoke_kernel(get_bytecode_record(call.bytecode, 0).interpreter, call.workspace, 0)
        return map_call.target

    return inlined(map_strip)
