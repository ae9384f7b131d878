"""Compiles the catalog's kernels into the package. The build hook runs this module, and so does `make kernels`."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from poolcli.kernels import abi
from poolcli.kernels.cpu.catalog import collect_general_specs, collect_tuned_specs
from poolcli.kernels.cpu.jit import store
from poolcli.kernels.cpu.jit.compiler_client import make_numba_environment
from poolcli.runtime import system

_MAX_PROCESSES = 8  # each takes up to 0.5 GB


def _build_kernel(spec: abi.KernelSpec, directory: Path) -> None:
    """Write the kernel `spec` to `directory` for every target.

    It is lowered and optimized once, for the oldest target, and LLVM emits that module for each target.
    """
    from poolcli.kernels.cpu.jit import lowering

    module = lowering.lower_to_llvm(spec)
    *newer_targets, oldest_target = store.get_prebuilt_targets()
    machines = {oldest_target: lowering.optimize_module(module, oldest_target, "")}
    for target in newer_targets:
        machines[target] = lowering.create_target_machine(target, "")
    for target, machine in machines.items():
        path = store.get_prebuilt_path(spec, target, directory)
        temporary_path = path.with_suffix(".part")
        temporary_path.write_bytes(machine.emit_object(module.clone()))
        temporary_path.replace(path)


def build_kernels(directory: Path) -> None:
    """Compile the catalog's kernels that `directory` lacks, and delete its outdated ones."""
    targets = list(store.get_prebuilt_targets())
    paths_by_spec = {}
    for spec in collect_general_specs() | collect_tuned_specs():
        paths_by_spec[spec] = [store.get_prebuilt_path(spec, target, directory) for target in targets]
    for outdated_path in set(directory.glob("*/*")).difference(*paths_by_spec.values()):
        outdated_path.unlink()
    for target in targets:
        (directory / target).mkdir(parents=True, exist_ok=True)
    missing_specs = [spec for spec, paths in paths_by_spec.items() if not all(path.exists() for path in paths)]
    environment = make_numba_environment(targets[-1], "")
    os.environ.clear()
    os.environ.update(environment)
    with ProcessPoolExecutor(min(system.count_usable_cpus(), _MAX_PROCESSES)) as executor:
        list(executor.map(partial(_build_kernel, directory=directory), missing_specs))


def main() -> None:
    """Build into the directory on the command line, or else into the package, where git ignores the result."""
    if len(sys.argv) > 1:
        build_kernels(Path(sys.argv[1]))
    else:
        build_kernels(store.PREBUILT_DIRECTORY)
        (store.PREBUILT_DIRECTORY / ".gitignore").write_text("*\n")


if __name__ == "__main__":
    main()
