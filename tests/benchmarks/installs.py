"""Installs the project outside its checkout, as users do, for timing first runs."""

import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments), "--no-deps"], check=True)


@cache
def get_install_directories():
    """Install the package from a wheel of the working tree and from the last commit; return both directories."""
    wheel_directory, from_wheel, from_git = (Path(name).absolute() for name in ("wheels", "from_wheel", "from_git"))
    _run_pip("wheel", ROOT, "--wheel-dir", wheel_directory)
    _run_pip("install", *wheel_directory.glob("*.whl"), "--target", from_wheel)
    _run_pip("install", f"git+{ROOT.as_uri()}", "--target", from_git)
    return from_wheel, from_git
