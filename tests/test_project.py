"""The stubs are current, and what the README and the docs tell people to type works."""

import contextlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from s1_client import Client
from s1_engine import Settings
from s1_server import LocalServer
from support.programs import needs_programs
from support.samples import ROOT
from support.waiting import PATIENCE, until

README = (ROOT / "README.md").read_text()


def test_the_committed_stubs_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "protos/generate.py", tmp_path], check=True)

    def stubs(root):
        return {path.relative_to(root): path.read_text() for path in root.glob("s1/*/*_pb2*")}

    assert stubs(tmp_path) == stubs(ROOT / "protos") != {}, "run `make stubs`"


def test_the_stubs_accept_the_oldest_supported_grpcio_and_protobuf():
    """Each stub refuses, on import, a runtime older than the one that it names."""
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = dict(line.split(">=") for line in required if ">=" in line)
    for package, stub, pattern in (
        ("grpcio", "decision_pb2_grpc.py", r"GRPC_GENERATED_VERSION = '(\d+)\.(\d+)\.(\d+)'"),
        ("protobuf", "decision_pb2.py", r"Domain\.PUBLIC,\s+(\d+),\s+(\d+),\s+(\d+),"),
    ):
        [named] = re.findall(pattern, (ROOT / "protos/s1/v1" / stub).read_text())
        assert list(map(int, named)) <= [*map(int, oldest[package].split(".")), 0], package


def test_the_client_has_the_servers_version_and_bounds():
    server, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "clients/python")
    )
    for key in ("version", "requires-python"):
        assert client[key] == server[key]
    stubs = [name for name in server["optional-dependencies"]["dev"] if name.startswith("types-")]
    assert set(client["dependencies"]) <= {*server["dependencies"], *stubs}


def test_the_client_imports_neither_numpy_nor_pillow():
    program = "import sys, s1_client; print({'numpy', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_nothing_below_the_formats_speaks_of_one():
    engine = ROOT / "engine/s1_engine"
    folders = [engine / name for name in ("scheduler", "runner", "models", "observing")]
    folders += ROOT / "kernels", ROOT / "telemetry"
    files = [path for folder in folders for path in folder.rglob("*.py")]
    # Idefics3's checkpoints have a tensor named modality_projection.
    words = re.compile(r"cua\b|letter|modalit(?!y_projection)|\bgoal", re.IGNORECASE)
    assert len(files) > 50 and [path for path in files if words.search(path.read_text())] == []


def blocks(language, page="README.md"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def run_as_typed(command, address):
    """Only the port differs: the test's server has a free one."""
    return subprocess.run(
        ["bash", "-o", "pipefail", "-ec", command.replace("127.0.0.1:50051", address)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


@needs_programs("grpcurl")
def test_the_readmes_grpcurl_lines(address):
    [block] = [block for block in blocks("sh") if block.startswith("grpcurl")]
    services, health, prediction = (
        run_as_typed(command, address) for command in re.split(r"\n(?=grpcurl)", block)
    )
    assert {"s1.v1.DecisionService", "grpc.health.v1.Health"} <= set(services.split())
    assert json.loads(health) == {"status": "SERVING"}
    [answer] = json.loads(prediction)["answers"]
    assert sum(answer["probabilities"].values()) == pytest.approx(1)


def test_the_readmes_predict_commands(address):
    commands = re.findall(r"^s1 predict (?:.*\\\n)*.*", README, re.M)
    assert commands
    for command in commands:
        program = f"{sys.executable} -P -m s1_server predict --address {address}"
        assert "confidence" in run_as_typed(command.replace("s1 predict", program), address)


def test_the_command_line_pages_file_of_requests(address):
    [command] = [block for block in blocks("sh", "docs/cli.md") if "--requests" in block]
    program = f"{sys.executable} -P -m s1_server predict --address {address}"
    printed = run_as_typed(command.replace("s1 predict", program), address).splitlines()
    answered = [json.loads(line)["response"]["request_id"] for line in printed]
    assert answered == ["tree", "screenshot", "field"]


@pytest.mark.slow
def test_the_readmes_explain_command_draws_the_readmes_picture(tmp_path):
    [command] = re.findall(r"^s1 explain (?:.*\\\n)*.*", README, re.M)
    with LocalServer(Settings(model="smolvlm", modality="image", device="cpu")) as server:
        program = f"{sys.executable} -P -m s1_server explain --address {server.address}"
        run_as_typed(
            f"{command.replace('s1 explain', program)} --output {tmp_path}/new.png", server.address
        )
    new, committed = (
        np.array(Image.open(path).convert("RGB").resize((12, 6), Image.Resampling.BOX), int)
        for path in (tmp_path / "new.png", ROOT / "docs/explanation.png")
    )
    assert np.abs(new - committed).max() < 30  # Coarsely, since text and margins vary by release.


@pytest.mark.slow
def test_the_guide_to_trust_works_as_typed(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("S1_DEVICE", "cpu")
    page, printed = (ROOT / "docs/trust.md").read_text(), ""
    typed = "".join(blocks("sh", "docs/trust.md")).replace("\\\n", "").splitlines()
    with contextlib.ExitStack() as running:

        def start(*command):
            process = running.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            running.callback(process.kill)
            return process

        for command in map(shlex.split, typed):
            if command[1] == "serve":
                running.close()
                address = start(*command, "--port=0").stdout.readline().split()[-1].decode()
                client = running.enter_context(Client(address))
            elif command[1] == "record":
                recorder = start(*command, f"--address={address}", "--count=6")
                until(lambda client=client: client.server_info().telemetry.subscribers)
            else:
                assert command[1] != "replay" or recorder.wait(PATIENCE) == 0
                printed += subprocess.check_output([*command, f"--address={address}"], text=True)

    def without_numbers(text):
        return re.sub(r"[\d.]+", "", text)

    for line in re.findall(r"^    (.*\w.*)", page, re.M):
        assert without_numbers(line) in without_numbers(printed)
    own, probe = map(float, re.findall(r"is right for (\d+\.\d)%", printed))
    assert probe > own + 15 and "0 of 3 answers changed" in printed
    assert "<img" in Path("report.html").read_text() and Image.open("bad.png").width > 500


def test_the_kernels_page(capsys):
    [code] = blocks("python", "docs/kernels.md")
    exec(code, {})
    assert capsys.readouterr().out == "[[0, 4, 9], [10, 11, -1]]\n"


@pytest.mark.slow
def test_the_in_process_example(capsys):
    runpy.run_path(str(ROOT / "examples/in_process.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("Sampleton ")


@pytest.mark.slow
def test_the_transformers_example(capsys):
    runpy.run_path(str(ROOT / "examples/record_transformers.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert any("Paris" in line for line in lines)
    assert [line.count("layer") for line in lines] == [3] * len(set(lines))


def test_the_readmes_python(address, monkeypatch, capsys):
    [code] = blocks("python")
    monkeypatch.chdir(ROOT)
    exec(code.replace("127.0.0.1:50051", address), {})
    assert capsys.readouterr().out.split()[0] in ("confirm", "back")


def test_the_telemetry_page_with_the_readmes_commands(
    address, client, tmp_path, monkeypatch, capsys
):
    subscribing, reading = blocks("python", "docs/telemetry.md")
    monkeypatch.chdir(tmp_path)
    program = [sys.executable, "-P", "-m", "s1_server"]
    with contextlib.ExitStack() as stack:
        watch, record = (
            stack.enter_context(
                subprocess.Popen(
                    [*program, *line.split(), f"--address={address}", "--count=5"],
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for line in re.findall(r"^s1 ((?:watch|record) [^#]*)", README, re.M)
        )
        for process in (watch, record):
            stack.callback(process.kill)
        until(lambda: client.server_info().telemetry.subscribers == 2)
        exec(subscribing.replace("127.0.0.1:50051", address), {})
        assert watch.stdout.read().count("LOGIT_LENS") == 5 and record.wait(PATIENCE) == 0
    exec(reading, {})
    printed = capsys.readouterr().out
    assert "next 3 (1, 88)" in printed and "\n(1, 88)" in printed and "hidden_state" in printed


@pytest.mark.parametrize(
    ("block", "ending"),
    [
        (0, "(5, {'name': 'logits'}, torch.Size([2, 3]))]"),
        pytest.param(1, "[0.0, 2.0, 4.0]", marks=pytest.mark.gpu),
    ],
)
def test_the_recorders_page(block, ending, capsys):
    exec(blocks("python", "docs/recorder.md")[block], {})
    assert capsys.readouterr().out.strip().endswith(ending)


@needs_programs("curl")
def test_the_docs_curl_lines(tiny):
    [asking] = blocks("sh", "docs/http.md")
    [scraping] = [block for block in blocks("sh", "docs/operations.md") if block.startswith("curl")]
    with LocalServer(tiny, http_port=0) as server:
        commands = (asking + scraping).replace("http://127.0.0.1:8000", server.http_url)
        health, prediction, metrics = (
            run_as_typed(command, server.address) for command in re.split(r"\n(?=curl)", commands)
        )
    assert json.loads(health) == {"status": "ready"}
    assert [a["type"] for a in json.loads(prediction)["answers"].values()] == [
        "choice",
        "noul",
        "score",
    ]
    operations = (ROOT / "docs/operations.md").read_text()
    served = {name for name in re.findall(r"# TYPE (s1_\w+)", metrics) if "_created" not in name}
    assert served == set(re.findall(r"`(s1_\w+)`", operations))


def test_help_imports_no_command_and_nothing_heavy():
    command = [sys.executable, "-P", "-X", "importtime", "-m", "s1_server", "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\S+)$", ended.stderr, re.M))
    assert "predict" in ended.stdout and "s1_server.cli" in imported
    assert not imported & {"grpc", "numpy", "rich", "torch", "s1_server.cli.terminal"}


def test_every_link_in_the_docs_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[ce]*/**/README.md")]
    for page in (page for page in pages if "node_modules" not in page.parts):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                slugs = {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}
                assert anchor in slugs, (page, path, anchor)
