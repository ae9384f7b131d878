"""Hatch's build hook: adds the prebuilt kernels to a wheel, and tags the wheel with their platform."""

import platform
import subprocess
import sys
import tempfile
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_JIT_PACKAGE = "poolcli.kernels.cpu.jit"
_PREBUILD_COMMAND = [sys.executable, "-m", f"{_JIT_PACKAGE}.prebuild"]
_PREBUILT_PATH_IN_WHEEL = f"{_JIT_PACKAGE.replace('.', '/')}/prebuilt"


def get_platform_tag(system: str, machine: str, libc_name: str) -> str:
    """Return the wheel platform tag for kernels built on `system` and `machine`, as `platform` reports them.

    Kernels are object files that are linked at run time, and refer only to unversioned symbols of the C and math
    libraries. So each tag names the oldest version that installers accept on every architecture of its system.
    """
    if system == "Darwin":
        return f"macosx_11_0_{machine}"
    if system == "Linux":
        return f"manylinux_2_17_{machine}" if libc_name == "glibc" else f"musllinux_1_1_{machine}"
    return f"{system}_{platform.release()}_{machine}".lower().replace("-", "_").replace(".", "_")


class PrebuiltKernelsHook(BuildHookInterface[Any]):
    """Compiles into a temporary directory for a wheel, and into the source tree for an editable install."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Compile the kernels, and add them and the platform tag to `build_data` unless `version` is editable."""
        self._kernel_directory = tempfile.TemporaryDirectory()
        if sys.platform == "win32":  # the command only prints that it needs WSL
            return
        if version == "editable":
            subprocess.run(_PREBUILD_COMMAND, cwd=self.root, check=True)
            return
        subprocess.run([*_PREBUILD_COMMAND, self._kernel_directory.name], cwd=self.root, check=True)
        build_data["force_include"][self._kernel_directory.name] = _PREBUILT_PATH_IN_WHEEL
        build_data["pure_python"] = False
        # Kernels do not use Python's C API, so one wheel serves every supported version.
        platform_tag = get_platform_tag(platform.system(), platform.machine(), platform.libc_ver()[0])
        build_data["tag"] = f"py3-none-{platform_tag}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Delete the temporary directory of kernels."""
        self._kernel_directory.cleanup()
