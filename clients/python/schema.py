"""Compiles the schema into the descriptor that the package loads. It needs buf."""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
DESCRIPTOR = HERE / "src/tensorsplice/schema.binpb"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the descriptor is stale")
    check = parser.parse_args().check
    command = ["buf", "build", "--path", "proto/tensorsplice/v1/tensorsplice.proto"]
    command += ["--as-file-descriptor-set", "--exclude-source-info", "--output", "-"]
    built = subprocess.check_output(command, cwd=HERE.parents[1])
    if not check:
        DESCRIPTOR.write_bytes(built)
    elif DESCRIPTOR.read_bytes() != built:
        sys.exit(f"{DESCRIPTOR} is stale: run {sys.argv[0]}")


if __name__ == "__main__":
    main()
