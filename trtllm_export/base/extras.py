"""The optional dependencies, as the installed package's own metadata lists them."""

import re
import shlex
import sys
from contextlib import suppress
from importlib import metadata

DISTRIBUTION = "trtllm-export"


def requirements(extra: str) -> list[str]:
    """Such as "torch>=2.7.1". Empty where this package is run from its source without being installed."""
    with suppress(metadata.PackageNotFoundError):
        lines = (line.partition(";") for line in metadata.requires(DISTRIBUTION) or ())
        return [wanted.strip() for wanted, _, marker in lines if re.search(f"extra == ['\"]{extra}['\"]", marker)]
    return []


def installed_versions(extra: str) -> dict[str, str | None]:
    """Of each package of the extra, without importing it. None for one that is missing."""
    versions: dict[str, str | None] = {}
    for requirement in requirements(extra):
        name = re.split(r"[^\w.-]", requirement)[0]
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions


def install_command(extra: str) -> str:
    """It names the packages and this interpreter, so it works from any folder, however this package was installed."""
    return shlex.join([sys.executable, "-m", "pip", "install", *(requirements(extra) or [f".[{extra}]"])])
