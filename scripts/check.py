"""Run every static check, and report all that fail: python scripts/check.py

Types and imports are checked on the installed wheel, since only there do the five folders
form one package.
"""

import os
import re
import subprocess
import sys

from environment import CONSTRAINTS, FOLDERS, PYPROJECT, ROOT, Environment
from wheel_contents import differences

# Each gives its problems as text, or nothing.


def lint(environment: Environment) -> str:
    return _complaints(environment, "-m", "ruff", "check", ".")


def formatting(environment: Environment) -> str:
    return _complaints(environment, "-m", "ruff", "format", "--check", ".")


def types(environment: Environment) -> str:
    cache = f"--cache-dir={environment.path / 'mypy'}"
    return _with_source_paths(_complaints(environment, "-m", "mypy", cache, "-p", "callboard"))


def examples(environment: Environment) -> str:
    """Most editors check users' code with pyright, which reads decorators differently from mypy."""
    return _complaints(environment, "-m", "pyright", "--pythonpath", str(environment.python), "examples")


def imports(environment: Environment) -> str:
    return _complaints(environment, "scripts/import_rules.py")


def wheel(environment: Environment) -> str:
    return "\n".join(differences(environment.wheel, ROOT))


def pins(_: Environment) -> str:
    """Whether everything that pyproject.toml names has a version in constraints.txt."""
    pinned = {_project_name(line) for line in CONSTRAINTS.read_text().splitlines() if "==" in line}
    unpinned = sorted({_project_name(requirement) for requirement in _requirements()} - pinned)
    return "\n".join(f"{name} is not pinned: run python scripts/pin.py" for name in unpinned)


def _requirements() -> list[str]:
    project = PYPROJECT["project"]
    groups = [group for name, group in PYPROJECT["dependency-groups"].items() if name != "pin"]
    lists = [project["dependencies"], *project["optional-dependencies"].values(), *groups]
    return [requirement for requirements in lists for requirement in requirements]


def _project_name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _complaints(environment: Environment, *arguments: str) -> str:
    done = subprocess.run(
        [environment.python, *arguments],
        cwd=ROOT,
        env=environment.variables() | {"PYTHONUTF8": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    return (done.stdout.strip() or f"exit status {done.returncode}") if done.returncode else ""


def _with_source_paths(output: str) -> str:
    """Point at the file to edit, not at its installed copy."""
    for folder, package in sorted(FOLDERS.items(), key=lambda item: -len(item[1])):
        installed = re.escape(os.path.join("site-packages", *package.split("/"), ""))
        output = re.sub(rf"(?m)^.*?{installed}", f"{folder}/", output)
    return output


def main() -> int:
    environment = Environment("check").prepare()
    failed = False
    for check in (lint, formatting, types, examples, imports, wheel, pins):
        problems = check(environment)
        print(f"{check.__name__}: FAILED\n{problems}\n" if problems else f"{check.__name__}: ok", flush=True)
        failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
