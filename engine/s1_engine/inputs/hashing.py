"""Content hashes, by which the prefix cache finds an image and a replica is chosen."""

from blake3 import blake3


def digest(tenant: str, kind: str, data: bytes) -> bytes:
    """`kind` says how the bytes are to be read."""
    return blake3(f"{tenant}\0{kind}\0".encode()).update(data).digest()
