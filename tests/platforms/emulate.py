"""Runs a Windows Python under Wine, or an ARM one under qemu, on a Linux machine with an x86-64 CPU.

    python -m tests.platforms.emulate {wine,qemu} FOLDER ARGUMENT...

The arguments go to that Python, which finds this checkout. It is installed in FOLDER with the base dependencies, and
for Wine also with the extras that work there. It needs micromamba and uv, and from Debian either qemu-user, or wine,
wine64 and binutils-mingw-w64-x86-64. For qemu, the Python that runs this needs pytest and the base dependencies too.
"""

import configparser
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTHON = "3.11"


def requirements(*extras):
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    lists = [settings["options"]["install_requires"], *(settings["options.extras_require"][name] for name in extras)]
    return [line for text in lists for line in text.splitlines() if line]


def install(folder, conda_platform, conda_packages, wheel_platform, site, packages):
    if not (folder / "python").exists():
        create = ["micromamba", "create", "-qy", "-c", "conda-forge", "--platform", conda_platform]
        subprocess.run([*create, "-p", folder / "python", f"python={PYTHON}", *conda_packages], check=True)
    target = ["--target", folder / "python" / site, "--python-platform", wheel_platform, "--python-version", PYTHON]
    tools = ["pytest", "hypothesis"]
    subprocess.run(["uv", "pip", "install", "-q", "--only-binary=:all:", *target, *packages, *tools], check=True)


def wine(folder):
    packages = [*requirements("interop", "plot", "sklearn", "tables", "tensorboard"), "pandas", "polars"]
    install(folder, "win-64", [], "x86_64-pc-windows-msvc", "Lib/site-packages", packages)
    # Wine 8 lacks the library from which Rust, and so safetensors, takes random numbers. This one hands the call on.
    exports = folder / "bcryptprimitives.def"
    exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    library = folder / "python/bcryptprimitives.dll"
    subprocess.run(["x86_64-w64-mingw32-ld", "--shared", "--entry=0", exports, "-o", library], check=True)

    def windows(*paths):
        return ";".join("Z:" + str(path).replace("/", "\\") for path in paths)

    os.environ.update(
        WINEPREFIX=str(folder / "prefix"),
        WINEDEBUG="-all",
        WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",  # NumPy needs Microsoft's own ucrtbase.
        WINEPATH=windows(folder / "python", folder / "python/Library/bin"),
        PYTHONPATH=windows(ROOT),
        NETBUILDER_CACHE_DIR=windows(folder / "kernels"),
    )
    if not (folder / "prefix").exists():
        subprocess.run(["wine", "winecfg", "-v", "win10"], check=True)
    return ["wine", folder / "python/python.exe"]


def qemu(folder):
    libraries = ["libstdcxx", "sysroot_linux-aarch64=2.28"]
    install(
        folder,
        "linux-aarch64",
        libraries,
        "aarch64-manylinux_2_28",
        f"lib/python{PYTHON}/site-packages",
        requirements(),
    )
    os.environ.update(
        PYTHONPATH=str(ROOT),
        PYTEST_PLUGINS="tests.platforms.under_qemu",
        NETBUILDER_HOST_PYTHON=sys.executable,
        NETBUILDER_CACHE_DIR=str(folder / "kernels"),
    )
    system = folder / "python/aarch64-conda-linux-gnu/sysroot"
    return ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", system, folder / f"python/bin/python{PYTHON}"]


if __name__ == "__main__":
    emulator, place, *arguments = sys.argv[1:]
    sys.exit(subprocess.run([*{"wine": wine, "qemu": qemu}[emulator](Path(place).resolve()), *arguments]).returncode)
