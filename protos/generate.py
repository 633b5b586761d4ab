"""Writes the Python stubs of every .proto file: beside them, or under the folder given."""

import sys
from pathlib import Path

from grpc_tools import protoc

root = Path(__file__).parent
out = sys.argv[1] if len(sys.argv) > 1 else root
outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
sys.exit(protoc.main(["protoc", f"-I{root}", *outputs, *map(str, sorted(root.rglob("*.proto")))]))
