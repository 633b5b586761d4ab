"""What is downloaded from a hub, and what happens when it does not answer."""

import dataclasses
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from s1_engine import LoadError
from s1_engine.loading import sources
from s1_engine.loading.checkpoint import Checkpoint
from support.checkpoints import edit_json, with_own_adapter
from support.samples import QUESTIONS, TREE, logits, serve
from support.stock import StockCua, largest_gap

ASKED, COMMIT, TAGGED = QUESTIONS[:1], "c" * 40, "d" * 40


class Hub(ThreadingHTTPServer):
    """Serves each folder under `root` as the repository maker/NAME, and NAME-v1.0 as its tag."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.downloads, self.unanswered = root, [], []
        self.is_silent, self.closing = False, threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.is_silent:
            self.server.unanswered.append(self.path)
            self.server.closing.wait()
            return
        _, name, *rest = self.path.partition("?")[0].removeprefix("/api/models")[1:].split("/")
        revision = rest[1] if rest[1:] else "main"
        commit = TAGGED if revision in ("v1.0", TAGGED) else COMMIT
        folder = self.server.root / (f"{name}-v1.0" if commit == TAGGED else name)
        if revision not in ("main", "v1.0", commit):
            return self.send_error(404)
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        if rest[:1] == ["resolve"]:
            body = files[file := "/".join(rest[2:])].read_bytes()
            self.server.downloads += [f"{name}/{file}"] * (self.command == "GET")
        elif rest[:1] == ["tree"]:
            entries = ({"path": n, "size": p.stat().st_size} for n, p in files.items())
            body = json.dumps([e | {"type": "file", "oid": commit} for e in entries]).encode()
        else:
            siblings = [{"rfilename": file} for file in files]
            body = json.dumps({"id": f"maker/{name}", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path) as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


@pytest.fixture
def published(copied):
    return dataclasses.replace(copied, model="maker/base", adapter="maker/adapters", format=None)


def silence(hub, monkeypatch):
    hub.is_silent = True
    monkeypatch.setattr(sources, "_HUB_TIMEOUT_SECONDS", 0.2)


def test_a_trainers_checkpoints_are_not_downloaded(hub, published, client, tmp_path):
    files = (path for path in tmp_path.rglob("*") if path.suffix in (".json", ".safetensors"))
    needed = sorted(str(path.relative_to(tmp_path)) for path in files)
    for folder in ("base", "adapters/text"):
        shutil.copytree(tmp_path / folder, tmp_path / folder / "checkpoint-500")
    with serve(published) as other:
        ours, local = (each.predict(ASKED, text=TREE) for each in (other, client))
    assert sorted(hub.downloads) == needed
    assert (logits(ours), ours.fingerprint) == (logits(local), local.fingerprint)


def test_a_deciders_tower_is_downloaded(hub, decider, tmp_path):
    shutil.copytree(decider.model, tmp_path / "decider")
    with serve(decider, model="maker/decider") as client:
        assert "image" in client.server_info().models


def test_an_adapter_beside_a_repositorys_weights_is_applied(hub, copied):
    local = with_own_adapter(copied)
    with serve(local, model="maker/base") as client:
        assert largest_gap(client, StockCua(local), ASKED, text=TREE) < 1e-5


@pytest.mark.parametrize(
    ("model", "marker", "words"),
    [
        ("base", None, "give --format"),
        ("base", "joint_head_config.json", "the marker of Clef"),
        ("base", "package/checkpoint/model.json", "the marker of Open-Jev"),
        ("adapters", None, "give it as --adapter"),
    ],
)
def test_no_weight_is_downloaded_before_the_format_is_known(
    hub, published, tmp_path, model, marker, words
):
    if marker:
        (path := tmp_path / model / marker).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    with (
        pytest.raises(LoadError, match=words),
        serve(published, model=f"maker/{model}", adapter=None),
    ):
        pass
    assert hub.downloads and not any(Path(f).suffix == ".safetensors" for f in hub.downloads)


@pytest.mark.parametrize("family", ["kev", "strands", "strands by provenance"])
def test_a_checkpoint_finds_its_base_at_its_revision(hub, request, pointer_base, tmp_path, family):
    local = request.getfixturevalue(family.split()[0])
    folder = shutil.copytree(local.model, tmp_path / "decisions")
    shutil.copytree(pointer_base, tmp_path / "qwen-v1.0")  # Its main branch holds nothing.
    if family == "kev":
        named = {"base": "maker/qwen", "base_revision": TAGGED}
        torch.save(torch.load(folder / "head.pt") | named, folder / "head.pt")
    else:
        revision = TAGGED if family == "strands" else None
        config = folder / "strands_decider_config.json"
        edit_json(config, base_model="maker/qwen", base_revision=revision)
        provenance = {
            "base_model": "maker/qwen",
            "base_model_revision": "old" if revision else TAGGED,
        }
        (folder / "provenance.json").write_text(json.dumps(provenance))
    with serve(local) as expected, serve(local, model="maker/decisions") as client:
        ours, theirs = (each.predict(ASKED, text=TREE) for each in (client, expected))
    assert (ours.model, logits(ours)) == ("maker/decisions", logits(theirs))


def test_a_revision_follows_an_at_sign(hub, chat, tmp_path, monkeypatch):
    shutil.copytree(chat.model, tmp_path / "llama-v1.0")
    with serve(chat) as local:
        expected = local.predict(ASKED, text=TREE)
    for _ in ("from the hub", "from the cache"):
        with serve(chat, model="maker/llama@v1.0") as client:
            ours = client.predict(ASKED, text=TREE)
        assert (ours.model, ours.fingerprint) == ("maker/llama@v1.0", expected.fingerprint)
        with pytest.raises(LoadError, match="maker/llama@v2 is no folder"):
            Checkpoint(dataclasses.replace(chat, model="maker/llama@v2"))
        silence(hub, monkeypatch)


def test_a_folder_has_no_revisions_but_may_have_an_at_sign(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(chat.model, tmp_path / "a@b").parent)
    assert Checkpoint(dataclasses.replace(chat, model="a@b")).names == {"text": "a@b"}
    Path("llama").mkdir()
    for name in ("llama@v1.0", "./llama@v1.0", "maker/llama@"):
        with pytest.raises(LoadError, match="is not a folder"):
            Checkpoint(dataclasses.replace(chat, model=name))


def test_no_weight_is_downloaded_for_an_architecture_that_is_refused(hub, chat, tmp_path):
    edit_json(shutil.copytree(chat.model, tmp_path / "llama") / "config.json", is_causal=False)
    with pytest.raises(LoadError, match="only causal attention"):
        Checkpoint(dataclasses.replace(chat, model="maker/llama"))
    assert hub.downloads and not any(Path(f).suffix == ".safetensors" for f in hub.downloads)


def test_a_cached_model_starts_though_the_hub_never_answers(hub, published, monkeypatch, caplog):
    with serve(published) as client:
        before = logits(client.predict(ASKED, text=TREE))
    silence(hub, monkeypatch)
    with serve(published) as client:
        assert logits(client.predict(ASKED, text=TREE)) == before
    assert len(hub.unanswered) <= 2  # Each repository is asked for once.
    assert "using the cached maker/base; the hub gave ReadTimeout" in caplog.text


def test_one_that_is_not_cached_is_refused_in_a_line(hub, published, monkeypatch):
    silence(hub, monkeypatch)
    with pytest.raises(LoadError) as refusal, serve(published):
        pass
    cause = "is not cached, and the hub did not give it: ReadTimeout: timed out"
    assert str(refusal.value) == f"maker/base is no folder, {cause}"
