"""Lowers a kernel's spec to LLVM IR through Numba, and that IR to object code for a CPU."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import njit
from numba.core import codegen

from poolcli.kernels import abi
from poolcli.kernels.cpu.jit.intrinsics import KERNEL_SIGNATURE, NUMBA_FLAGS, Kernel
from poolcli.kernels.cpu.loops import (
    bytecode,
    direct,
    driver,
    filters,
    finalizers,
    histograms,
    outer_axis_passes,
    row_passes,
    sampling,
    scattering,
    selection,
    summaries,
    voting,
)

# The function that builds a kernel's Python source from its spec, by the spec's `loop` field.
_BUILDERS_BY_LOOP: dict[str, Callable[[Any], Kernel]] = {
    # Passes
    "outer_axis": outer_axis_passes.build_outer_axis_pass,
    "scan": outer_axis_passes.build_scan_pass,
    "strided_row": row_passes.build_strided_row_pass,
    "horizontal": row_passes.build_horizontal_pass,
    "gather": row_passes.build_gather_pass,
    "radix4": row_passes.build_radix4_pass,
    "shifted_merge": outer_axis_passes.build_shifted_merge_pass,
    # Finalizers
    "elementwise": finalizers.build_elementwise_finalizer,
    "median": selection.build_quantile_finalizer,
    "mode": selection.build_mode_finalizer,
    # Kernels that Python calls
    "drive": driver.build_driver,
    "direct": direct.build_direct_kernel,
    "interpret": bytecode.build_interpreter,
    "count": histograms.build_counting_kernel,
    "slide": histograms.build_sliding_histogram_kernel,
    "filter": filters.build_filter_kernel,
    "sample": sampling.build_sampling_kernel,
    "vote": voting.build_voting_kernel,
    "distribute": scattering.build_distribution_kernel,
    "summarize": summaries.build_summary_kernel,
    "join": summaries.build_summary_merge_kernel,
}
# Numba's functions return a status and pass the result through a pointer. The entry point wraps one as a C function.
_NUMBA_SIGNATURE = "i32 (ptr, ptr, i64, i64)"
_ENTRY_POINT_TEMPLATE = """
define i64 @kernel(i64 %first, i64 %second) "prefer-vector-width"="512" {{
  %result = alloca i64
  %error = alloca ptr
  call i32 @"{name}"(ptr %result, ptr %error, i64 %first, i64 %second)
  %value = load i64, ptr %result
  ret i64 %value
}}
"""


class _IrOnlyLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A Numba code library that stops at linked IR. Optimizing and loading it would take a quarter of Numba's time."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        pass

    def get_pointer_to_function(self, name: str) -> int:
        """Finalize the IR, and return a null pointer."""
        self._ensure_finalized()
        return 0


codegen.JITCPUCodegen._library_class = _IrOnlyLibrary
codegen.JITCPUCodegen.set_env = lambda *_: None  # the original compiles the module to look up an address in it


def _build_python_kernel(spec: abi.KernelSpec) -> Kernel:
    """Return the Python function, specialized for `spec`, that Numba compiles."""
    if isinstance(spec, abi.InstructionSpec):
        return bytecode.build_instruction_kernel(spec)
    if isinstance(spec, abi.ScatterSpec):
        return scattering.build_scatter_kernel(spec)
    return _BUILDERS_BY_LOOP[spec.loop](spec)


def lower_to_llvm(spec: abi.KernelSpec) -> Any:
    """Return the kernel `spec` as an unoptimized LLVM module, whose only public function is named "kernel"."""
    dispatcher = njit(KERNEL_SIGNATURE, forceinline=True, **NUMBA_FLAGS)(_build_python_kernel(spec))
    (compiled,) = dispatcher.overloads.values()
    function_name = compiled.fndesc.mangled_name
    module = llvm.parse_assembly(compiled.library.get_llvm_str() + _ENTRY_POINT_TEMPLATE.format(name=function_name))
    signature = str(module.get_function(function_name).global_value_type)
    if signature != _NUMBA_SIGNATURE:
        raise RuntimeError(f"this version of Numba gives functions the type {signature}; expected {_NUMBA_SIGNATURE}")
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != "kernel" and not symbol.is_declaration:
            symbol.linkage = "internal"
    return module


def create_target_machine(cpu_name: str, cpu_features: str) -> Any:
    """Return LLVM's target machine for a CPU of this process's architecture."""
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu_name, cpu_features, opt=2, reloc="pic", codemodel="default")


def optimize_module(module: Any, cpu_name: str, cpu_features: str) -> Any:
    """Optimize `module` in place for that CPU, and return the CPU's target machine."""
    machine = create_target_machine(cpu_name, cpu_features)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The loops are vectorized already, so these transformations would only add variants of them.
    tuning.loop_vectorization = False
    tuning.slp_vectorization = False
    tuning.loop_interleaving = False
    tuning.loop_unrolling = False
    pass_builder = llvm.create_pass_builder(machine, tuning)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return machine


def emit_object_code(module: Any, cpu_name: str, cpu_features: str) -> bytes:
    """Optimize `module` in place, and return its object code for that CPU."""
    machine = optimize_module(module, cpu_name, cpu_features)
    return bytes(machine.emit_object(module))
