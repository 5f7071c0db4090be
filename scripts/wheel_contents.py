"""Compare a wheel with the sources that git tracks."""

import subprocess
import zipfile
from collections.abc import Iterator
from pathlib import Path

from environment import FOLDERS


def differences(wheel: Path, root: Path) -> Iterator[str]:
    listing = subprocess.run(["git", "ls-files", "-z", "--", *FOLDERS], cwd=root, capture_output=True)
    if listing.returncode:
        yield f"git could not list the sources: {listing.stderr.decode().strip()}"
        return
    sources = {}
    for source in filter(None, listing.stdout.decode().split("\0")):
        folder, _, rest = source.partition("/")
        sources[f"{FOLDERS[folder]}/{rest}"] = source
        inner = f"{FOLDERS[folder]}/{rest.partition('/')[0].removesuffix('.py')}"
        if inner in FOLDERS.values():
            yield f"{source} has the name of the layer {inner}, and one would hide the other"

    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    for name in sorted(sources.keys() - packed):
        yield f"{sources[name]} is missing from the wheel"
    for name in sorted(packed - sources.keys()):
        yield f"{name} is in the wheel, but git does not track its source"
    for package in sorted({name.rpartition("/")[0] for name in packed if name.endswith(".py")}):
        if f"{package}/__init__.py" not in packed:
            yield f"{package} has modules but no __init__.py, so the import rules cannot see them"
