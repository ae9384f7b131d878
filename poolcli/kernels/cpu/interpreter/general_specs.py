"""Replaces a job's tuned kernel specs with general ones. Each merges the same voxels in the same order."""

from collections.abc import Sequence

from poolcli.kernels import abi
from poolcli.kernels.abi import FinalizerSpec, PassSpec, ScatterSpec, get_bit_width, get_byte_size, get_unsigned_type
from poolcli.kernels.cpu import schedule
from poolcli.kernels.cpu.schedule import Stage
from poolcli.kernels.state_specs import StateSpec

_VECTOR_BYTES = 64  # two AVX2 registers
_SHORT_WINDOW_LANES = 4
COMMON_TAP_COUNTS = (8, 27)  # these windows have their own median and mode kernels, which select in registers
_MIN_SCATTER_RANK = 5


def _count_general_lanes(*element_types: str) -> int:
    return _VECTOR_BYTES // max(map(get_byte_size, element_types))


def _make_general_pass(spec: PassSpec, loop: str, lanes: int | None = None, **fields: int) -> PassSpec:
    """Return a general pass with `loop` and `fields`, and with the state type, merge and tap function of `spec`."""
    state_type = spec.state.replace("i", "u")  # sums wrap around, so one kernel serves signed and unsigned states
    lanes = lanes or _count_general_lanes(state_type)
    general_spec = PassSpec(
        state_type, state_type, spec.merge, tap_transform=spec.tap_transform, loop=loop, lanes=lanes, general=True
    )
    return general_spec._replace(from_scratch=True, **fields)  # type: ignore[arg-type]


def _make_outer_axis_pass(spec: PassSpec, gathers_taps: bool, is_scalar: bool) -> PassSpec:
    lanes = 1 if is_scalar else None
    return _make_general_pass(spec, "outer_axis", lanes, taps=1 if gathers_taps else abi.GENERAL_TAPS)


def make_shifted_merge_pass(map_spec: PassSpec) -> PassSpec:
    """Return the pass that merges shifted copies of a component. It has nothing to tune, so it is always general."""
    return _make_general_pass(
        map_spec._replace(tap_transform=""), "shifted_merge", 2 * _count_general_lanes(map_spec.state)
    )


def _make_horizontal_pass(spec: PassSpec, is_short: bool) -> PassSpec:
    # Lanes past a window's end hold zeros, so additional lanes change no sum.
    long_window_lanes = schedule.FLOAT_SUM_LANES if spec.state == "f64" else None
    return _make_general_pass(spec, "horizontal", _SHORT_WINDOW_LANES if is_short else long_window_lanes, channels=1)


def _make_gather_pass(spec: PassSpec, tap_count: int) -> PassSpec:
    lanes = schedule.count_gather_pass_lanes(spec.state)
    return _make_general_pass(spec, "gather", lanes, channels=1, taps=tap_count)


def _make_halving_pass(spec: PassSpec, gathers_taps: bool) -> PassSpec:
    return _make_general_pass(spec, "strided_row", stride=2, channels=1, taps=1 if gathers_taps else 2, dilation=1)


def _generalize_pass(stage: Stage) -> PassSpec:
    """Return the general pass that replaces the tuned pass of `stage`."""
    spec = stage.spec
    gathers_taps = bool(stage.gathered_taps)
    if spec.loop in ("strided_row", "radix4"):
        halving_pass = _make_halving_pass(spec, gathers_taps)
        if (spec.stride, spec.channels, spec.taps, spec.dilation) == (2, 1, halving_pass.taps, 1):
            return halving_pass
        if spec.channels == 1 or not spec.tap_transform:
            return _make_general_pass(spec, "radix4", channels=spec.channels)
    if spec.loop == "gather":
        return _make_gather_pass(spec, spec.taps)
    if spec.loop == "horizontal":
        return _make_horizontal_pass(spec, is_short=spec.lanes <= _SHORT_WINDOW_LANES)
    if spec.loop == "scan":
        return _make_general_pass(spec, "scan")
    return _make_outer_axis_pass(spec, gathers_taps, is_scalar=spec.lanes == 1)


def list_general_passes(map_spec: PassSpec, gathers_taps: bool) -> list[PassSpec]:
    """Return every general pass that the component of `map_spec` may need, for any windows."""
    passes = [] if gathers_taps else [make_shifted_merge_pass(map_spec)]
    gather_tap_counts = (1,) if gathers_taps else (1, 2, schedule.MAX_GATHER_PASS_TAPS)
    for spec in (map_spec, map_spec._replace(tap_transform="")):
        passes += [_make_outer_axis_pass(spec, gathers_taps, is_scalar) for is_scalar in (True, False)]
        passes += [_make_gather_pass(spec, tap_count) for tap_count in gather_tap_counts]
        if not gathers_taps:
            passes += [_make_horizontal_pass(spec, is_short) for is_short in (True, False)]
        if spec.tap_transform != "weight":  # the remaining loops take only regular windows
            passes.append(_make_halving_pass(spec, gathers_taps))
            passes.append(_make_general_pass(spec, "radix4", channels=1))
            if not gathers_taps:
                passes.append(_make_general_pass(spec, "scan"))
    return passes


def generalize_stages(stages: Sequence[Stage]) -> list[Stage]:
    """Return the general stages that replace the tuned `stages` of one component.

    Bytecode applies the value map. If the first pass goes through long rows, it calls that bytecode itself, since its
    windows may be too large for a buffer. Otherwise the bytecode is a separate stage.
    """
    first = stages[0]
    later_stages = [stage._replace(spec=_generalize_pass(stage)) for stage in stages[1:]]
    bytecode_pass = _make_general_pass(first.spec, "bytecode")
    bytecode_stage = Stage(bytecode_pass, axis=0, input_number=first.input_number, map_spec=first.spec)
    if not first.axis:
        return [bytecode_stage, *later_stages]
    if first.spec.loop in ("outer_axis", "scan") and (later_stages or first.spec.lanes > 1):
        if first.spec.loop == "scan":
            first_pass = _make_general_pass(first.spec, "scan")
        else:
            first_pass = _make_outer_axis_pass(first.spec, bool(first.gathered_taps), is_scalar=False)
        return [first._replace(spec=first_pass, map_spec=first.spec), *later_stages]
    return [bytecode_stage, first._replace(spec=_generalize_pass(first), input_number=0), *later_stages]


def get_kernel_spec(spec: PassSpec) -> abi.KernelSpec:
    """Return the kernel that runs the general pass `spec`."""
    if spec.loop == "bytecode":
        return abi.INTERPRETER
    # The channel count of a general radix-4 pass sizes its buffers, but is not compiled in.
    return spec._replace(channels=1) if spec.loop == "radix4" else spec


def widen_mode_weights(state: StateSpec) -> StateSpec:
    """Return `state` with a mode's tap weights as u8 or in the type of its votes, as general kernels take them."""
    if (
        state.finalizer.loop != "mode"
        or not state.finalizer.has_count_component
        or state.finalizer.components[1] == "u8"
    ):
        return state
    key_component, weight_component = state.components
    weight_bits = max(map(get_bit_width, (weight_component.map_spec.state, state.finalizer.vote_type)))
    weight_type = get_unsigned_type(min(weight_bits, 64))
    weight_component = weight_component._replace(map_spec=weight_component.map_spec._replace(state=weight_type))
    finalizer = state.finalizer._replace(components=(key_component.map_spec.state, weight_type))
    return state._replace(components=(key_component, weight_component), finalizer=finalizer)


def split_finalizer(finalizer: FinalizerSpec, tap_count: int) -> tuple[FinalizerSpec, FinalizerSpec | None]:
    """Return the part of `finalizer` that bytecode runs, and the kernel that first selects a median or mode, if any."""
    if finalizer.loop == "elementwise":
        return finalizer, None
    key_type = finalizer.components[0]
    weight_type = finalizer.components[1] if finalizer.has_count_component else ""
    is_quantile = finalizer.finalizer == "quantile"
    is_common = tap_count in COMMON_TAP_COUNTS and weight_type in ("", "u8") and not is_quantile
    is_pairwise = finalizer.loop == "mode" and tap_count <= abi.MAX_PAIRWISE_TAPS
    tap_limit = abi.MAX_PAIRWISE_TAPS if is_pairwise else schedule.ANY_TAP_COUNT
    if finalizer.loop == "mode":
        # A vote holds a window's total weight, or in a sorted window a tap's weight above its position.
        vote_bits = 16
        if weight_type == "u8" and not is_pairwise:
            vote_bits = 32
        elif weight_type:
            vote_bits = max(vote_bits, get_bit_width(weight_type))
        finalizer = finalizer._replace(vote_type=get_unsigned_type(max(vote_bits, get_bit_width(key_type))))
    selection_spec = FinalizerSpec(
        source=key_type,
        target=key_type,
        finalizer="quantile" if is_quantile else "",
        loop=finalizer.loop,
        components=finalizer.components,
        has_count_component=finalizer.has_count_component,
        weight_type=finalizer.weight_type if finalizer.loop == "median" else "",
        vote_type=finalizer.vote_type,
        may_be_empty=finalizer.has_count_component and finalizer.loop == "mode",
        taps=tap_count if is_common else tap_limit,
        lanes=_count_general_lanes(key_type, finalizer.vote_type or key_type),
        general=True,
    )
    return finalizer, selection_spec


def generalize_scatter(spec: ScatterSpec) -> ScatterSpec:
    """Return the general kernel that replaces the tuned scatter `spec`.

    It takes at least _MIN_SCATTER_RANK axes, so the caller must prepend axes of length 1 to a volume with fewer.
    """
    rank = max(_MIN_SCATTER_RANK, len(spec.indexed))
    return spec._replace(indexed=(True,) * rank, dilated=True, general=True)
