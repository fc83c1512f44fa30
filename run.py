"""Set up a virtual environment in .venv, and run the demo or the tests in it.

python3 run.py demo
python3 run.py test [pytest's arguments]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT / ".venv"
PYTHON = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The pip requirement and the Python arguments of each task.
TASKS = {
    "demo": (".", ["examples/quickstart.py"]),
    "test": (".[test]", ["-m", "pytest", "-n", "auto", "--dist", "loadgroup", "-m", "not slow"]),
}


def main(task: str = "", *arguments: str) -> int:
    if task not in TASKS:
        sys.exit(__doc__)
    requirement, command = TASKS[task]
    if not PYTHON.exists():
        venv.create(VENV_DIRECTORY, with_pip=True)
    install_command = [PYTHON, "-m", "pip", "install", "--quiet", "--editable", requirement]
    install_status = subprocess.call(install_command, cwd=ROOT)
    if install_status != 0:
        return install_status
    return subprocess.call([PYTHON, *command, *arguments], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
