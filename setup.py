"""Builds the CUDA extension with ninja. Without nvcc the package installs without it.

With EP_LAYERS_EXPERIMENTAL_NVSHMEM=1 a second one is built too, where PyTorch's NVSHMEM is found.
Its failure is only a warning.
"""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path("ep_layers/csrc")
DEFAULT_ARCHITECTURES = "8.0 9.0 10.0+PTX"
NAMED_ARCHITECTURES = {
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}
OLDEST_ARCHITECTURE = 80
OLDEST_CUDA = (12, 4)
# The experts' GEMMs are built for Hopper alone, whatever the list says, and loaded only there.
HOPPER_FLAGS = ["-gencode=arch=compute_90a,code=sm_90a"]
NVSHMEM_FILES = ["include/nvshmem_host.h", "lib/libnvshmem_device.a", "lib/libnvshmem_host.so.3"]


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which("nvcc", path=f"{home}/bin") if home else shutil.which("nvcc")
    if nvcc is None and not home:
        nvcc = shutil.which("nvcc", path="/usr/local/cuda/bin")
    if nvcc is None:
        return None
    version = re.search(r"release (\d+)\.(\d+)", run(nvcc, "--version"))
    return nvcc if version and tuple(map(int, version.groups())) >= OLDEST_CUDA else None


def wants_nvshmem() -> bool:
    """Once built in this tree it is kept up to date: it must match the first extension."""
    built = [*Path().glob("ep_layers/_nvshmem*.so"), *Path().glob("build/*/ep_layers/_nvshmem*.so")]
    return os.environ.get("EP_LAYERS_EXPERIMENTAL_NVSHMEM") == "1" or bool(built)


def find_nvshmem() -> Path | None:
    """Build isolation takes the installing environment off sys.path, so look there as well."""
    folders = [*sys.path, sysconfig.get_path("purelib"), site.getusersitepackages()]
    if sys.prefix != (active := os.environ.get("VIRTUAL_ENV", sys.prefix)):
        folders.append(sysconfig.get_path("purelib", "venv", {"base": active}))
    roots = (Path(folder, "nvidia", "nvshmem").resolve() for folder in folders)
    return next((r for r in roots if all((r / name).exists() for name in NVSHMEM_FILES)), None)


def run(*command: str) -> str:
    return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)


def gencode_flags(nvcc: str) -> list[str]:
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    names = asked or DEFAULT_ARCHITECTURES
    if not asked and "compute_100" not in run(nvcc, "--list-gpu-arch").split():
        names = "8.0 9.0+PTX"  # before CUDA 12.8
    for name, numbers in NAMED_ARCHITECTURES.items():
        names = names.replace(name, numbers)
    flags = []
    for name in names.replace(";", " ").replace(",", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", name)
        if match is None:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {name!r}; write it like '8.0;9.0;10.0+PTX'")
        if int(match[1] + match[2]) >= OLDEST_ARCHITECTURE:
            number = match[1] + match[2] + match[3]
            flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            if match[4]:
                flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    if not flags:
        sys.exit(f"TORCH_CUDA_ARCH_LIST is {asked!r}, but the kernels need 8.0 or later")
    return flags


def toolkit_root(nvcc: str) -> Path:
    """Asks nvcc, which may be a link or a wrapper script."""
    settings = run(nvcc, "--dryrun", "-c", "-x", "cu", os.devnull)
    return Path(re.findall(r"^#\$ TOP=(.*)$", settings, re.MULTILINE)[0].strip()).resolve()


def nvshmem_flags(gencode: list[str]) -> tuple[list[str], list[str]]:
    """What compiling and linking the second extension take."""
    assert NVSHMEM is not None
    # NVSHMEM's device library is linked in, which rules PTX out. Its host library is named by its
    # soname alone: at run time PyTorch has loaded it, wherever it lies.
    gencode = [flag for flag in gencode if "code=sm_" in flag]
    compile_ = [*gencode, "-rdc=true", f"-I{NVSHMEM / 'include'}"]
    compile_.append("-maxrregcount=128")  # a kernel's own limit, for the functions that it calls
    link = [*gencode, "-Xcompiler=-fPIC,-fvisibility=hidden", f"-L{NVSHMEM / 'lib'}"]
    return compile_, [*link, "-lnvshmem_device", "-l:libnvshmem_host.so.3"]


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        try:
            self.run_ninja(ext)
        except subprocess.CalledProcessError as error:
            if not ext.optional:
                raise
            # An earlier build would not match the first extension.
            for stale in self.get_ext_fullpath(ext.name), self.get_ext_filename(ext.name):
                Path(stale).unlink(missing_ok=True)
            raise CompileError("installing without the experimental NVSHMEM path") from error

    def run_ninja(self, ext: Extension) -> None:
        import pybind11

        assert NVCC is not None
        folder = Path(self.build_temp, ext.name).resolve()
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)

        def words(*arguments: object) -> str:
            return shlex.join(map(str, arguments)).replace("$", "$$")

        def path(name: Path) -> str:
            return re.sub(r"([$ :])", r"$\1", str(name.resolve()))

        common = [NVCC, "-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden", "-DNDEBUG"]
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        root = toolkit_root(NVCC)
        libraries = [f"-L{root / name}" for name in ("lib64", "lib")]
        # The runtime is linked statically and hidden, so it never meets PyTorch's.
        link = [NVCC, "-shared", "-cudart=static", "-Xlinker=--exclude-libs=ALL,-s"]
        device_flags, link_flags = gencode_flags(NVCC), ["-nodlink"]
        if ext.optional:
            device_flags, link_flags = nvshmem_flags(device_flags)
            includes += [flag for flag in device_flags if flag.startswith("-I")]
        lines = []
        rules = {"cu": ["-O3", *device_flags], "hopper": ["-O3", *HOPPER_FLAGS]}
        for rule, flags in (*rules.items(), ("cpp", ["-O2", *includes])):
            command = f"{words(*common, *flags)} -MD -MF $out.d -c $in -o $out"
            lines += [
                f"rule {rule}",
                f"  command = {command}",
                "  depfile = $out.d",
                "  deps = gcc",
            ]
        command = f"{words(*link, *libraries)} $in {words(*link_flags)} -ldl -o $out"
        lines += ["rule link", f"  command = {command}"]
        objects = {f"{s.relative_to(CSRC)}.o": s for s in map(Path, ext.sources)}
        for name, source in objects.items():
            rule = "hopper" if source.match("experts/*.cu") else source.suffix[1:]
            lines.append(f"build {name}: {rule} {path(source)}")
        lines += [f"build {path(target)}: link {' '.join(objects)}", ""]
        (folder / "build.ninja").write_text("\n".join(lines))
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        ninja = [shutil.which("ninja") or sys.executable]
        ninja += ["-m", "ninja"] if ninja == [sys.executable] else []
        subprocess.run([*ninja, "-C", str(folder), *jobs], check=True)


NVCC = find_nvcc()
if NVCC is None:
    print("ep_layers: found no nvcc 12.4 or later; installing without the kernels", file=sys.stderr)
NVSHMEM = find_nvshmem() if wants_nvshmem() else None
if NVSHMEM is None and wants_nvshmem():
    print("ep_layers: found no NVSHMEM beside PyTorch; installing without it", file=sys.stderr)


def sources_in(*folders: str) -> list[str]:
    paths = (path for folder in folders for path in (CSRC / folder).iterdir())
    return sorted(str(path) for path in paths if path.suffix in (".cu", ".cpp"))


EXTENSIONS = []
if NVCC:
    SOURCES = sources_in(".", "common", "normal", "low_latency", "network")
    SOURCES += sources_in("experts", "lending", "deep_ep", "forwarding")
    EXTENSIONS.append(Extension("ep_layers._C", SOURCES))
if NVCC and NVSHMEM:
    EXTENSIONS.append(Extension("ep_layers._nvshmem", sources_in("nvshmem"), optional=True))
setup(ext_modules=EXTENSIONS, cmdclass={"build_ext": BuildWithNinja})
