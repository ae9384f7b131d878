"""The modules that the command keeps libraries from importing."""

import os
import sys
from importlib import import_module

import pytest

from poolcli.cli.startup import UnusedModules, block_imports
from tests.support import files
from tests.support.commands import run_cli


def test_block_imports_on_exit_restores_sys_modules():
    unused = UnusedModules(optional=("this", "os"), unconditional=("absent_module",))
    modules_before = dict(sys.modules)
    with block_imports(unused):
        with pytest.raises(ImportError):
            import_module("this")
        assert import_module("absent_module").any_name is None
        assert import_module("os") is os
    assert sys.modules == modules_before


@pytest.mark.parametrize(
    "arguments",
    ["avg in.nii.gz -k 2 -o out.mgz", "avg in.nrrd --global --axes SI -o out.npy", "avg in.nii.gz -k 2 -o out.zarr"],
)
def test_command_small_job_imports_no_unused_dependency(arguments):
    files.save_volume("in.nii.gz", files.make_noise((4, 4, 4)))
    run_cli("convert in.nii.gz -o in.nrrd")
    import_log = run_cli(arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "numpy" in import_log
    for submodule_prefix in ("scipy.", "pydicom.", "fsspec.", "nibabel.gifti.", "llvmlite.ir"):
        assert submodule_prefix not in import_log
