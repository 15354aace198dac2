"""Set up another Python on an x86-64 Debian machine, and run pytest in it.

    python tests/platforms/rigs.py windows|aarch64|lowest [pytest's arguments]

`windows` runs under Wine and `aarch64` under QEMU. `lowest` has the lowest version of each dependency that
pyproject.toml allows. The rigs stay in `.rigs`, or in the folder that GRUKIT_RIGS names, and need micromamba.
"""

import argparse
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
RIGS = Path(os.environ.get("GRUKIT_RIGS") or ROOT / ".rigs").resolve()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PYTHON = PROJECT["requires-python"].removeprefix(">=")

# An Arm Neoverse N1, as Linux describes it. QEMU shows the host's description, on which ONNX Runtime crashes.
ARM_PROCESSOR = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1

"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def requirements(*extras):
    """Those of the base install and of these extras, with references to other extras followed."""
    found = set(PROJECT["dependencies"])
    for line in (line for extra in extras for line in PROJECT["optional-dependencies"][extra]):
        others = re.fullmatch(r"grukit\[(.*)\]", line)
        found |= set(requirements(*others[1].split(","))) if others else {line}
    return sorted(found)


def install_from_debian(*packages):
    if subprocess.run(["dpkg", "-s", *packages], capture_output=True).returncode:
        apt = [*["sudo"] * (os.geteuid() != 0), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        run(*apt, "update")
        run(*apt, "install", "--yes", "--no-install-recommends", *packages, stdout=subprocess.DEVNULL)


def install_from_conda_forge(folder, platform, *packages):
    options = ["--root-prefix", RIGS / "downloads/conda", "--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "--quiet", "--yes", *options, "--platform", platform, "--prefix", folder, *packages)


def install_wheels(site_packages, platform, packages):
    """By uv, because pip takes the markers of a requirement, such as `sys_platform`, from the machine that it is on."""
    if not (uv := RIGS / "uv/bin/uv").exists():
        install_from_conda_forge(RIGS / "uv", "linux-64", "uv")
    wanted = ["--python-platform", platform, "--python-version", PYTHON, "--only-binary", ":all:"]
    folders = ["--cache-dir", RIGS / "downloads/uv", "--target", site_packages]
    run(uv, "pip", "install", "--quiet", "--python", sys.executable, *wanted, *folders, *packages)


def write_launcher(folder, script):
    """`bin/launch` runs the rig's Python, and can be used by hand too."""
    (launcher := folder / "bin/launch").parent.mkdir(exist_ok=True)
    launcher.write_text(f"#!/bin/bash\nrig={shlex.quote(str(folder))}\n{script}\n", encoding="utf-8")
    launcher.chmod(0o755)


def set_up_windows(folder, packages):
    install_from_conda_forge(folder, "win-64", f"python={PYTHON}")
    install_wheels(folder / "Lib/site-packages", "windows", packages)
    run("winecfg", "-v", "win10", env=os.environ | {"WINEPREFIX": str(folder / "wine"), "WINEDEBUG": "-all"})
    # Wheels written in Rust take random bytes from a library that Wine 8 lacks. This one forwards to an older name.
    (folder / "random.def").write_text("EXPORTS\nProcessPrng=advapi32.SystemFunction036\n", encoding="ascii")
    link = ["lld-link", "/dll", "/noentry", "/machine:x64", "/def:random.def"]
    run(*link, "/out:random.dll", cwd=folder)  # with no input, it writes just random.lib
    run(*link, "random.lib", "/out:bcryptprimitives.dll", cwd=folder)
    write_launcher(
        folder,
        """export WINEPREFIX=$rig/wine WINEDEBUG=-all WINEPATH=Z:$rig/Library/bin PYTHONPATH=Z:$PYTHONPATH
# Microsoft's C and C++ libraries, which come with this Python, replace Wine's. A crash starts no debugger.
export WINEDLLOVERRIDES='ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d'
export KMP_AFFINITY=disabled
set -o pipefail
wine "$rig/python.exe" "$@" < /dev/null 2>&1 | cat  # under Wine, Python can write only to a pipe""",
    )


def set_up_aarch64(folder, packages):
    install_from_conda_forge(folder, "linux-aarch64", f"python={PYTHON}")
    install_wheels(folder / f"lib/python{PYTHON}/site-packages", "aarch64-manylinux_2_28", packages)
    (folder / "root/proc").mkdir(parents=True)  # QEMU looks for each file here first
    (folder / "root/lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    (folder / "root/proc/cpuinfo").write_text("".join(map(ARM_PROCESSOR.format, range(os.cpu_count()))), "ascii")
    # -0 makes this script `sys.executable`, so that child processes are emulated too.
    write_launcher(folder, 'exec qemu-aarch64 -cpu neoverse-n1 -L "$rig/root" -0 "$0" "$rig/bin/python" "$@"')


def set_up_lowest(folder, packages):
    """torch comes from conda-forge, whose CPU build is a small part of the size of the wheel."""
    (torch,) = (each for each in packages if each.startswith("torch=="))
    install_from_conda_forge(folder, "linux-64", f"python={PYTHON}", "pip", f"py{torch}=cpu_generic*")
    others = [each for each in packages if each != torch]
    run(
        folder / "bin/python",
        "-m",
        "pip",
        "install",
        "--quiet",
        "--root-user-action=ignore",
        *others,
        "--editable",
        ROOT,
    )
    # A wheel that is imported before torch would load the system's C++ library, which can be too old for it.
    write_launcher(folder, 'LD_PRELOAD=$rig/lib/libstdc++.so.6 exec "$rig/bin/python" "$@"')


def lowest(lines):
    unbounded = [line for line in lines if ">=" not in line]
    if unbounded:
        sys.exit(f"pyproject.toml declares no lowest version of {', '.join(unbounded)}")
    return [line.replace(">=", "==", 1) for line in lines]


class Rig(NamedTuple):
    set_up: Callable
    packages: list
    debian_packages: tuple = ()


def rig_named(name):
    tools = ["pytest", "hypothesis"]
    if name == "windows":
        torch = re.search(r"torch==\S+", (ROOT / "Makefile").read_text(encoding="utf-8"))[0]
        return Rig(set_up_windows, [*requirements("all"), torch, *tools], ("wine", "wine64", "lld"))
    if name == "aarch64":  # with the lowest torch, because later wheels for Arm need gigabytes of CUDA libraries
        packages = [*requirements("all"), *lowest(PROJECT["optional-dependencies"]["torch"]), *tools]
        return Rig(set_up_aarch64, packages, ("qemu-user", "libc6-arm64-cross"))
    # JAX would need a later NumPy and SciPy than grukit does.
    packages = lowest(set(requirements("all")) - set(PROJECT["optional-dependencies"]["jax"]))
    tools += ["pytest-xdist", "einops", "opacus", "openpyxl", "ptflops", "selenium", "thop"]
    return Rig(set_up_lowest, [*sorted(packages), *tools])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rig", choices=["windows", "aarch64", "lowest"])
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not shutil.which("micromamba"):
        sys.exit("the rigs take their Pythons from conda-forge: install micromamba")

    rig, folder = rig_named(arguments.rig), RIGS / arguments.rig
    if rig.debian_packages:
        install_from_debian(*rig.debian_packages)
    recipe = hashlib.sha256(Path(__file__).read_bytes() + repr(rig.packages).encode()).hexdigest()
    if not (finished := folder / f"{recipe}.finished").exists():
        print(f"Setting up {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        rig.set_up(folder, rig.packages)
        finished.touch()

    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    environment.pop("GRUKIT_CACHE_DIR", None)  # each system's default is part of the test
    pytest = [folder / "bin/launch", "-m", "pytest", *arguments.pytest_arguments]
    sys.exit(subprocess.run(pytest, cwd=ROOT, env=environment).returncode)


if __name__ == "__main__":
    main()
