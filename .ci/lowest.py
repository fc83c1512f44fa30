"""Print a pip constraint for the lowest version that pyproject.toml declares of each dependency."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [project["optional-dependencies"][name] for name in ("dbt", "plot", "sklearn", "spark")]
for requirement in [*project["dependencies"], *(each for extra in extras for each in extra)]:
    name, version = re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement).groups()
    print(f"{name}=={version}")
