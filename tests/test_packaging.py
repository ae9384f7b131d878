"""The wheel's platform tag, and the Makefile's choice of interpreter."""

import platform
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging import tags

from poolcli.build_hook import get_platform_tag
from tests.support.settings import ROOT

PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def test_platform_tag_of_this_machine_is_installable_and_publishable():
    tag = get_platform_tag(platform.system(), platform.machine(), platform.libc_ver()[0])
    assert tags.Tag("py3", "none", tag) in set(tags.sys_tags())
    assert not tag.startswith("linux_")


@pytest.mark.parametrize("machine", ["arm64", "x86_64"])
@pytest.mark.parametrize("macos_version", [(11, 0), (15, 4), (26, 1)])
def test_platform_tag_of_macos_is_installable(machine, macos_version):
    assert get_platform_tag("Darwin", machine, "") in set(tags.mac_platforms(macos_version, machine))


def test_python_version_file_matches_pyproject():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert settings["project"]["requires-python"] == f">={PYTHON_VERSION}"


def make_environment(interpreter_versions):
    """Run the Makefile's rule for .venv with only mock interpreters on the PATH, each of which logs its use."""
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, name)
    Path("bin").mkdir()
    for name in ("cat", "make"):
        Path("bin", name).symlink_to(shutil.which(name))
    for name, version in interpreter_versions.items():
        script = f'#!/bin/sh\nif [ "$1" = --version ]; then echo Python {version}; else echo {name} > used; fi\n'
        Path("bin", name).write_text(script)
        Path("bin", name).chmod(0o755)
    command = ["make", f".venv/bin/python{PYTHON_VERSION}"]
    return subprocess.run(command, env={"PATH": str(Path("bin").absolute())}, capture_output=True, text=True)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
class TestMakefile:
    def test_interpreter_with_newer_default_is_found_by_version(self):
        result = make_environment({"python3": "3.99.1", f"python{PYTHON_VERSION}": f"{PYTHON_VERSION}.2"})
        assert result.returncode == 0, result.stderr
        assert Path("used").read_text().strip() == f"python{PYTHON_VERSION}"

    def test_interpreter_of_other_version_stops_with_remedy(self):
        result = make_environment({"python3": "3.99.1"})
        assert result.returncode != 0
        assert f"uv python install {PYTHON_VERSION}" in result.stderr
        assert not Path("used").exists()
