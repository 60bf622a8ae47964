"""Installs packages from conda-forge. Usage: create_conda_environment.py PREFIX SPEC..."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def create_environment(prefix: str, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create_environment(sys.argv[1], sys.argv[2:]))
    # Skip interpreter finalization, which can abort while rattler's worker threads are running.
    os._exit(0)
