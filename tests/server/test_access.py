"""TLS, mutual TLS and tokens, with real certificates."""

import asyncio
import contextlib
import dataclasses
import hmac
import threading
from types import SimpleNamespace

import grpc
import pytest
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from s1_client import AsyncClient, Client
from s1_engine import LoadError
from s1_engine.inputs import images, words
from s1_server import Access, LocalServer, cli
from support.calls import PREDICT, SERVING, health, refused
from support.processes import running
from support.samples import QUESTIONS, TREE, logits, png
from support.waiting import PATIENCE, held_engine

ONE = QUESTIONS[:1]
ANN, BOB, WATCHER, BOTH = "ann-3fa9c1d0", "bob+77e2/b4a=", "watcher-90c4", "both-5d1e"
TOKENS = {"predict_tokens": (ANN, BOB, BOTH), "watch_tokens": (WATCHER, BOTH)}
Code = grpc.StatusCode


@contextlib.contextmanager
def guarded(tiny, **access):
    with LocalServer(dataclasses.replace(tiny, cache_mib=64), access=Access(**access)) as server:
        yield server.address


@pytest.fixture(scope="module")
def address(tiny):
    with guarded(tiny, **TOKENS) as address:
        yield address


@pytest.fixture(scope="module")
def mutual(tiny, pki):
    with guarded(tiny, **pki.server, tls_client_ca=pki.ca) as address:
        yield address


def outcomes(address, **credentials):
    """Of predicting, subscribing and asking for the server's info, which both clients agree on."""

    def calls(client):
        yield lambda: client.predict(ONE, text=TREE, capture={}, timeout=PATIENCE)
        yield from (client.stream_records, client.server_info)

    async def awaited(call):
        try:
            await call()
        except grpc.RpcError as error:
            return error.code()
        return Code.OK

    async def both():
        async with AsyncClient(address, **credentials) as client:
            codes = [await awaited(call) for call in calls(client)]
        with Client(address, **credentials) as client:
            blocking = [await awaited(lambda c=c: asyncio.to_thread(c)) for c in calls(client)]
        assert blocking == codes
        return codes

    return asyncio.run(both())


def test_each_token_has_its_own_rights(address):
    assert outcomes(address, token=ANN) == [Code.OK, Code.PERMISSION_DENIED, Code.OK]
    assert outcomes(address, token=WATCHER) == [Code.PERMISSION_DENIED, Code.OK, Code.OK]
    assert outcomes(address, token=BOTH) == [Code.OK] * 3
    for token in (None, "nobody", ANN[:-1], ANN + "0", ANN.upper()):
        assert outcomes(address, token=token) == [Code.UNAUTHENTICATED] * 3


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([f"bearer  {ANN}"], Code.INVALID_ARGUMENT),  # Let in, and then found empty.
        ([ANN], Code.UNAUTHENTICATED),
        ([f"Basic {ANN}"], Code.UNAUTHENTICATED),
        (["Bearer "], Code.UNAUTHENTICATED),
        ([f"Bearer {ANN} {BOB}"], Code.UNAUTHENTICATED),
        (["Bearer guess", f"Bearer {ANN}"], Code.UNAUTHENTICATED),
    ],
)
def test_the_header_holds_one_bearer_token(address, values, code):
    with grpc.insecure_channel(address) as channel:
        metadata = [("authorization", value) for value in values]
        error = refused(channel.unary_unary(PREDICT), b"", metadata=metadata)
    assert error.code() == code and ANN not in error.details()


def test_health_needs_no_token_and_reflection_does(address):
    with grpc.insecure_channel(address) as channel:
        assert health(channel) == SERVING

        def services(**options):
            asked = iter([ServerReflectionRequest(list_services="")])
            [response] = ServerReflectionStub(channel).ServerReflectionInfo(asked, **options)
            return [service.name for service in response.list_services_response.service]

        assert refused(services).code() == Code.UNAUTHENTICATED
        assert "s1.v1.DecisionService" in services(metadata=[("authorization", f"Bearer {ANN}")])


@pytest.mark.skipif(not hasattr(health_pb2, "HealthListRequest"), reason="needs newer stubs")
def test_listing_healths_services_needs_a_token_and_logs_nothing(address, caplog):
    with grpc.insecure_channel(address) as channel:
        listing, asked = HealthStub(channel).List, health_pb2.HealthListRequest()
        assert refused(listing, asked).code() == Code.UNAUTHENTICATED
        listed = listing(asked, metadata=[("authorization", f"Bearer {ANN}")])
    statuses = {name: own.status for name, own in listed.statuses.items()}
    assert statuses == {"": SERVING, "s1.v1.DecisionService": SERVING} and not caplog.text


def test_tokens_from_an_iterator_still_guard(tiny):
    with guarded(tiny, predict_tokens=iter([ANN])) as address, Client(address) as client:
        assert refused(client.server_info).code() == Code.UNAUTHENTICATED


def test_a_stranger_is_turned_away_before_its_message(address):
    done = threading.Event()
    with grpc.insecure_channel(address) as channel:
        never_sent = (b"" for _ in range(1) if not done.wait(2 * PATIENCE))
        error = refused(channel.stream_unary(PREDICT), never_sent, timeout=PATIENCE)
    done.set()
    assert error.code() == Code.UNAUTHENTICATED


def test_every_token_is_compared_in_constant_time_whatever_is_given(address, monkeypatch):
    lengths, compare = [], hmac.compare_digest

    def noting(known, given):
        lengths.append((len(known), len(given)))
        return compare(known, given)

    monkeypatch.setattr(hmac, "compare_digest", noting)
    for token in (ANN, WATCHER, "x", "x" * 999):
        with Client(address, token=token) as client, contextlib.suppress(grpc.RpcError):
            client.server_info()
    assert lengths == [(32, 32)] * 16


def assert_share_nothing(ann, bob, monkeypatch):
    decodes, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *a: decodes.append(a) or decode(*a))
    for screen in ({"image": png(90, 70, seed=7)}, {"text": "the password is swordfish"}):
        cold = ann.predict(ONE, **screen)
        assert ann.predict(ONE, **screen).usage.computed_tokens < cold.usage.computed_tokens
        other = bob.predict(ONE, **screen)
        assert (other.usage, other.executions) == (cold.usage, cold.executions)
        assert logits(other) == logits(cold)
    assert len(decodes) == 2


def test_tokens_share_no_cached_state(address, monkeypatch):
    with Client(address, token=ANN) as ann, Client(address, token=BOB) as bob:
        assert_share_nothing(ann, bob, monkeypatch)


def test_certificates_share_no_cached_state(mutual, pki, monkeypatch):
    ann, bob = (Client(mutual, tls_ca=pki.ca, **holder) for holder in (pki.ann, pki.bob))
    with ann, bob:
        assert_share_nothing(ann, bob, monkeypatch)


def test_tokens_share_no_work_within_a_step(address):
    with Client(address, token=ANN) as ann, Client(address, token=BOB) as bob:
        turns = iter([ann, ann, bob, ann])
        either = SimpleNamespace(predict=lambda *a, **k: next(turns).predict(*a, **k))
        with held_engine(either) as send:
            calls = [send(ONE, text="in one step") for _ in range(3)]
        first, other, same = (call.result().usage.computed_tokens for call in calls)
    assert first == other > same == 0


def test_tokens_share_no_remembered_words(address, monkeypatch):
    merged, ids_by_text = [], words.ids_by_text
    monkeypatch.setattr(words, "ids_by_text", lambda *a: merged.extend(a[1]) or ids_by_text(*a))
    for token in (ANN, ANN, BOB):
        with Client(address, token=token) as client:
            client.predict(ONE, text="marlin", skip_cache=True)
    assert merged.count("marlin") == 2


def test_tls(tiny, pki):
    with guarded(tiny, **pki.server) as address:
        assert outcomes(address, tls_ca=pki.ca) == [Code.OK] * 3
        for trust in ({}, {"tls": True}, {"tls_ca": pki.other_ca}):
            assert outcomes(address, **trust) == [Code.UNAVAILABLE] * 3
    with guarded(tiny, **pki.elsewhere) as address:
        assert outcomes(address, tls_ca=pki.ca) == [Code.UNAVAILABLE] * 3


def test_mutual_tls(mutual, pki):
    assert outcomes(mutual, tls_ca=pki.ca, **pki.ann) == [Code.OK] * 3
    for holder in ({}, pki.stranger, pki.expired):
        assert outcomes(mutual, tls_ca=pki.ca, **holder) == [Code.UNAVAILABLE] * 3


def test_access_that_cannot_work_is_named(tiny, pki, tmp_path):
    key = serialization.load_pem_private_key(pki.server["tls_key"].read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (locked := tmp_path / "locked.key").write_bytes(
        key.private_bytes(*form, serialization.BestAvailableEncryption(b"secret"))
    )
    for access, cause in [
        ({"tls_cert": pki.ca}, "tls_cert and tls_key go together"),
        ({"tls_client_ca": pki.ca}, "tls_client_ca needs tls_cert"),
        ({"tls_cert": "", "tls_key": ""}, "tls_cert is empty"),
        (pki.server | {"tls_cert": tmp_path / "none"}, "tls_cert: cannot read .*No such file"),
        (pki.server | {"tls_cert": locked}, "tls_cert: .* holds no certificate"),
        (pki.server | {"tls_client_ca": locked}, "tls_client_ca: .* holds no certificate"),
        (pki.server | {"tls_key": pki.ann["tls_key"]}, "tls_key: .*MISMATCH"),
        (pki.server | {"tls_key": pki.ca}, "tls_key: .* holds no usable key"),
        (pki.server | {"tls_key": locked}, "tls_key: .* is encrypted"),
        ({"predict_tokens": ANN}, "must be a list of tokens"),
        ({"predict_tokens": [""]}, "predict_tokens: a token is"),
        ({"watch_tokens": [ANN]}, "none to predict"),
    ]:
        with pytest.raises(LoadError, match=cause), guarded(tiny, **access):
            pass
    assert ANN not in repr(Access(**TOKENS))
    for credentials in ({"token": "a\nb"}, {"tls_cert": pki.ca}, {"tls_ca": locked}):
        with pytest.raises(ValueError, match=r"a token is|go together|holds no certificate"):
            Client(**credentials)


@pytest.fixture
def started(monkeypatch, capsys):
    """Runs `s1 serve` up to where it would listen. Gives its `Access`, or its complaint."""

    def start(*flags, **environment):
        seen = []

        async def serve(make_backend, access, *_):
            seen.append(access)

        with monkeypatch.context() as patch:
            patch.setattr("s1_server.cli.serve.serve_until_stopped", serve)
            patch.setattr("signal.signal", lambda *_: None)
            for name, value in environment.items():
                patch.setenv(name, value)
            return capsys.readouterr().err if cli.main(["serve", *map(str, flags)]) else seen[0]

    return start


def test_beyond_loopback_needs_tokens_mutual_tls_or_insecure(started, pki):
    tls = "--tls-cert", pki.server["tls_cert"], "--tls-key", pki.server["tls_key"]
    assert started() == started("--host=localhost") == Access()
    for host in ("--host=0.0.0.0", "--host=::"):
        assert "--insecure" in started(host) == started(host, *tls)
        assert started(host, "--insecure") == Access(insecure=True)
        assert started(host, *tls, "--tls-client-ca", pki.ca).tls_client_ca
        assert started(host, S1_PREDICT_TOKENS=ANN) == Access(predict_tokens=(ANN,))


@pytest.mark.parametrize("guard", ["insecure", "mutual TLS"])
def test_beyond_loopback_watching_always_takes_a_watch_token(tiny, pki, monkeypatch, guard):
    monkeypatch.setattr("s1_server.server.is_exposed", lambda _: True)
    access, reach = {"insecure": True}, {}
    if guard == "mutual TLS":
        access, reach = pki.server | {"tls_client_ca": pki.ca}, pki.ann | {"tls_ca": pki.ca}
    with guarded(tiny, **access) as address:
        assert outcomes(address, **reach) == [Code.OK, Code.PERMISSION_DENIED, Code.OK]
    with guarded(tiny, **access, watch_tokens=[WATCHER]) as address:
        assert outcomes(address, **reach) == [Code.OK, Code.UNAUTHENTICATED, Code.OK]
        assert outcomes(address, **reach, token=WATCHER) == [Code.OK] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tokens_come_from_a_file_or_the_environment(started, tmp_path, encoding):
    file = tmp_path / "tokens"
    file.write_text(f"# agents\n{ANN}\n\n  {BOB}, {BOTH} \n", encoding, newline="\r\n")
    given = {"S1_PREDICT_TOKENS": "overridden", "S1_WATCH_TOKENS": f"{WATCHER},{BOTH}\n"}
    assert started("--predict-token-file", file, **given) == Access(**TOKENS)


def test_a_source_without_good_tokens_stops_start_up_and_is_not_quoted(started, tmp_path):
    file = tmp_path / "tokens"
    assert "No such file" in started("--predict-token-file", file)
    assert started(S1_PREDICT_TOKENS="") == "s1 serve: S1_PREDICT_TOKENS holds no token\n"
    for content, cause in (("# none\n", "holds no token"), (f"{BOB}\n{ANN} # Ann", "line 2")):
        file.write_text(content)
        error = started("--predict-token-file", file)
        assert cause in error and ANN not in error and error.count("\n") == 1


@pytest.mark.slow
def test_the_commands_reach_a_server_with_mutual_tls_and_tokens(
    tiny, pki, tmp_path, monkeypatch, capsys
):
    def as_flags(files):
        return [f"--{name.replace('_', '-')}={path}" for name, path in files.items()]

    (tmp_path / "token").write_text(f"{BOTH}\n")
    flags = (
        *as_flags(pki.server),
        f"--tls-client-ca={pki.ca}",
        f"--watch-token-file={tmp_path}/token",
    )
    with running(tiny, *flags, S1_PREDICT_TOKENS=f"{ANN},{BOTH}") as process:
        reach = f"--address={process.address}", f"--tls-ca={pki.ca}", *as_flags(pki.ann)
        asked = "--text=x", "--option=a"
        assert cli.main(["predict", *reach, *asked]) == 1
        assert "UNAUTHENTICATED: this server needs a token" in capsys.readouterr().err
        monkeypatch.setenv("S1_TOKEN", ANN)
        assert cli.main(["predict", *reach, *asked]) == 0
        for command in (["watch"], ["record", str(tmp_path)]):
            assert cli.main([*command, *reach]) == 1
            assert "PERMISSION_DENIED: that token has no right to watch" in capsys.readouterr().err
        drawn = f"--token-file={tmp_path}/token", f"--output={tmp_path}/e.png"
        assert cli.main(["explain", *reach, *asked, *drawn]) == 0
        assert ANN not in process.log() and BOTH not in process.log()
