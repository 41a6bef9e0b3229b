"""Install Python and pip from conda-forge, since Debian's Python is too old.

usage: install_python.py VERSION PREFIX
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(version: str, prefix: str) -> None:
    specs = [f"python {version}.* *_cp{version.replace('.', '')}", "pip"]
    await install(await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect()), prefix)


asyncio.run(main(*sys.argv[1:]))
