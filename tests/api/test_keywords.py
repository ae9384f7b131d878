"""The keywords of the Python functions: signatures, static types and error messages."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import click
import h5py
import numpy as np
import pytest

import poolcli
from poolcli.cli import commands
from tests.support import files
from tests.support.settings import ROOT

FUNCTIONS_BY_COMMAND = {
    "max": poolcli.pool_file,
    "unpool": poolcli.unpool_file,
    "pyramid": poolcli.pyramid_file,
    "convert": poolcli.convert_file,
    "stats": poolcli.stats_file,
}


@pytest.mark.parametrize("function", [poolcli.pool, poolcli.unpool, poolcli.stats, *FUNCTIONS_BY_COMMAND.values()])
def test_signature_every_keyword_is_explicit_typed_and_documented(function):
    for name, parameter in inspect.signature(function).parameters.items():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert parameter.annotation != parameter.empty
        if parameter.kind == parameter.KEYWORD_ONLY:
            assert f"    {name}: " in function.__doc__


@pytest.mark.parametrize("command_name", FUNCTIONS_BY_COMMAND)
def test_signature_every_command_option_is_a_keyword(command_name):
    root_command = commands.build_root_command()
    command = root_command.get_command(click.Context(root_command), command_name)
    option_names = {parameter.name for parameter in command.params if parameter.expose_value}
    keywords = set(inspect.signature(FUNCTIONS_BY_COMMAND[command_name]).parameters)
    assert option_names - keywords <= {"inputs", "files_from", "json"}


def test_mypy_misspelled_keyword_or_reducer_is_an_error():
    Path("user.py").write_text("""import numpy, poolcli
values, indices = poolcli.pool(numpy.ones(4), "max", kernel=(2,), padding=((0, 1),), return_indices=True)
shape = poolcli.pool_file("a.nii", "b.nii", "mean", voxel_size=1.5, memory="256M").shape
poolcli.pool(values, "max", kernal=2)
poolcli.pool(values, "maxx", kernel=2)
poolcli.pyramid_file("a.nii", "b.h5", "sum")
poolcli.poool
class Tensor: is_cuda = False
tensor: Tensor = poolcli.smooth(poolcli.pool(Tensor(), "max", kernel=2), sigma=1)
tensor = poolcli.pool(values, "max", kernel=2)
""")
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "pyproject.toml", Path("user.py").absolute()]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert set(re.findall(r"user.py:(\d+): error", report)) == {"4", "5", "6", "7", "10"}, report


@pytest.mark.parametrize(
    ("function", "keyword", "suggestion"),
    [
        (poolcli.pool, "kernel_size", "kernel"),
        (poolcli.pool, "ceil_mode", "ceil"),
        (poolcli.pool, "axis", "axes"),
        (poolcli.pool, "indices", "return_indices"),
        (poolcli.pool, "dilaton", "dilation"),
        (poolcli.pool, "output_size", "size"),
        (poolcli.resample, "output_size", "shape"),
        (poolcli.resample, "order", "interpolation"),
        (poolcli.smooth, "axis", "axes"),
        (poolcli.smooth, "ceil_mode", None),
    ],
)
def test_function_unknown_keyword_suggests_accepted_one(function, keyword, suggestion):
    suffix = f" (did you mean {suggestion}?)" if suggestion else ""
    with pytest.raises(TypeError) as caught:
        function(np.ones(4), **{keyword: 2})
    assert str(caught.value) == f"no such option for {function.__name__}: {keyword}{suffix}"


@pytest.mark.parametrize("path", ["in.nii", Path("in.nii")])
@pytest.mark.parametrize(
    ("function", "arguments"), [(poolcli.pool, ["max"]), (poolcli.resample, []), (poolcli.smooth, [])]
)
def test_array_function_path_input_suggests_file_function(function, arguments, path):
    with pytest.raises(poolcli.UsageError, match=f"not the path in.nii; did you mean {function.__name__}_file"):
        function(path, *arguments)


@pytest.mark.parametrize(
    ("source", "options", "expected_message"),
    [
        ("c.npy", {}, "one of kernel, size, global_, voxel_size, shape, radius, like and across, such as kernel=2"),
        ("c.npy", {"kernel": 2, "count_include_pad": True}, "count_include_pad goes with avg"),
        ("c.npy", {"kernel": 9}, "a smaller kernel, add padding or ceil"),
        ("c.npy", {"kernel": 2}, "add force=True"),
        ("c.npy", {"kernel": 2, "memory": "1M"}, "use memory='192M' or more"),
        ("c.npy", {"kernal": 2}, "no such option for pool_file: kernal"),
        ("a --force.h5", {"kernel": 2}, "^a --force.h5: holds several .* as in 'a --force.h5:/a'$"),
    ],
)
def test_error_from_function_names_keywords_and_is_picklable(source, options, expected_message):
    files.save_volume("c.npy", np.ones(4))
    files.save_volume("out.npy", np.ones(4))
    with h5py.File("a --force.h5", "w") as file:
        file["a"] = np.ones(4)
        file["b"] = np.ones(4)
    with pytest.raises(poolcli.PoolError, match=expected_message) as caught:
        poolcli.pool_file(source, "out.npy", "max", **options)
    unpickled = pickle.loads(pickle.dumps(caught.value))
    assert type(unpickled) is type(caught.value)
    assert str(unpickled) == str(caught.value)


def test_stats_file_existing_output_error_names_keyword():
    files.save_volume("c.npy", np.ones(4))
    Path("out.tsv").write_text("")
    with pytest.raises(poolcli.PoolError, match="add force=True"):
        poolcli.stats_file("c.npy", "out.tsv")
