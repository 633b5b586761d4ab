from datetime import datetime
from types import SimpleNamespace

import pytest
import trustme

from s1_server import LocalServer


@pytest.fixture(scope="module")
def server(decider):
    with LocalServer(decider, http_port=0) as server:
        yield server


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """The files of two authorities, and for each holder its `tls_cert` and `tls_key`."""
    folder, ours, theirs = tmp_path_factory.mktemp("pki"), trustme.CA(), trustme.CA()

    def write(name, blob):
        blob.write_to_path(str(folder / name))
        return folder / name

    def issue(name, authority, *identities, **options):
        leaf = authority.issue_cert(*identities, **options)
        return {
            "tls_cert": write(f"{name}.pem", leaf.cert_chain_pems[0]),
            "tls_key": write(f"{name}.key", leaf.private_key_pem),
        }

    past = {"not_before": datetime(2001, 1, 1), "not_after": datetime(2002, 1, 1)}
    return SimpleNamespace(
        ca=write("ca.pem", ours.cert_pem),
        other_ca=write("other-ca.pem", theirs.cert_pem),
        server=issue("server", ours, "127.0.0.1"),
        elsewhere=issue("elsewhere", ours, "s1.example"),
        ann=issue("ann", ours, "ann.example"),
        bob=issue("bob", ours, "bob.example"),
        expired=issue("expired", ours, "ann.example", **past),
        stranger=issue("stranger", theirs, "ann.example"),
    )
