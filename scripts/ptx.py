"""Regenerates the committed PTX from the kernel's source. It needs no GPU.

    pip install nvidia-cuda-nvrtc-cu12==12.2.140
    python scripts/ptx.py            rewrite src/backend/cuda/kernel.ptx
    python scripts/ptx.py --check    fail if that file is out of date

That release of NVRTC gives the same text every time, and PTX that drivers from 535 on accept.
"""

import argparse
import ctypes
import importlib.metadata
import sys
from pathlib import Path

PACKAGE = "nvidia-cuda-nvrtc-cu12"
VERSION = "12.2.140"
OPTIONS = [b"--gpu-architecture=compute_75", b"--std=c++17"]
SOURCE = Path(__file__).resolve().parent.parent / "src/backend/cuda/kernel.cu"
PTX = SOURCE.with_suffix(".ptx")


def load_nvrtc() -> ctypes.CDLL:
    try:
        package = importlib.metadata.distribution(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        sys.exit(f"NVRTC is missing: pip install {PACKAGE}=={VERSION}")
    if package.version != VERSION:
        sys.exit(f"NVRTC is {package.version}: pip install {PACKAGE}=={VERSION}")
    folder = Path(str(package.locate_file("nvidia/cuda_nvrtc/lib")))
    # NVRTC opens its builtins by name, and so finds them only if they are already loaded.
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.2"), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def read_text(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_kernel() -> str:
    nvrtc = load_nvrtc()
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), SOURCE.read_bytes(), SOURCE.name.encode(), 0, None, None
    )
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    failed = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)
    log = read_text(nvrtc, program, "ProgramLog")
    if failed or log:
        sys.exit(log or f"NVRTC failed with status {failed}")
    return read_text(nvrtc, program, "PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description="Regenerate the kernel's PTX.")
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    check = parser.parse_args().check
    ptx = compile_kernel()
    if not check:
        PTX.write_text(ptx)
    elif PTX.read_text() != ptx:
        sys.exit(f"{PTX.name} is out of date: run scripts/ptx.py")


if __name__ == "__main__":
    main()
