"""The Node and browser examples, run as examples/README.md says, against real servers."""

import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from s1_client import Option, Question
from s1_engine.observing import telemetry
from s1_engine.observing.subscribers import Subscriber
from s1_server import Access, LocalServer
from support.programs import needs_programs
from support.records import subscribed
from support.samples import ROOT, png
from support.waiting import PATIENCE

README = (ROOT / "examples/README.md").read_text()
ACCOUNT_PAGE = (ROOT / "examples/agent/account.html").read_text()
HANDED_OVER = 3
NOTHING_CLICKED = "The page says: Nothing has been clicked."

needs_node = needs_programs("node", "npm")
needs_chromium = needs_programs("chromium")


def typed(program):
    [command] = re.findall(rf"^{program} .*", README, re.M)
    return command


def run(command, folder=ROOT, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "S1_TOKEN"}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        shlex.split(command),
        cwd=folder,
        env=inherited | {"PATH": path} | variables,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )


def aimed_at(address, command):
    before, after = command.split("127.0.0.1:50051")
    return before + address + after


def lines_of(result, status=0):
    assert (result.returncode, result.stderr) == (status, "")
    return result.stdout.splitlines()


def complaint(result):
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    return line


@pytest.fixture
def unreachable():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Runs the example in a copy that holds nothing else but the .proto files."""
    root = tmp_path_factory.mktemp("node")
    for folder in ("examples/node", "protos"):
        ignored = shutil.ignore_patterns("node_modules", "*.py*")
        shutil.copytree(ROOT / folder, root / folder, ignore=ignored)
    installed = run(typed("npm"), root)
    assert installed.returncode == 0, installed.stderr
    assert not (root / "examples/node/package-lock.json").exists()
    return lambda address, **variables: run(aimed_at(address, typed("node")), root, **variables)


@pytest.mark.slow
@needs_node
class TestNode:
    def test_it_prints_what_the_python_client_gets(self, node, address, client):
        options = [
            Option(id="confirm", label="Confirm address"),
            Option(id="back", label="Go back"),
        ]
        response = client.predict(
            [Question(id="next", goal="Accept this delivery address", options=options)],
            text='button "Confirm address"\nbutton "Go back"',
            capture={"kinds": ["logit_lens"]},
        )
        [answer] = response.answers

        def odds(probabilities):
            return "confirm {confirm:.4f}, back {back:.4f}".format_map(probabilities)

        assert lines_of(node(address)) == [
            f"answer: {answer.choice} ({odds(answer.probabilities)})",
            f"confidence: {answer.confidence:.4f}",
            *(f"layer {r.layer}: {odds(r.logit_lens.probabilities)}" for r in response.records),
            f"decision: {answer.choice}",
        ]

    def test_it_does_not_wait_for_a_decision_that_a_gap_took(
        self, node, address, client, monkeypatch
    ):
        # The least queue that the settings allow holds all of so small a request's records.
        monkeypatch.setattr(
            telemetry, "Subscriber", lambda wanted, _, totals: Subscriber(wanted, 0, totals)
        )
        answer, _, *gaps = lines_of(node(address))
        assert answer.startswith("answer: ")
        missed = [re.fullmatch(r"gap: (\d+) missed \(GAP_REASON_QUEUE_FULL\)", gap) for gap in gaps]
        assert sum(int(match[1]) for match in missed) == len(client.server_info().layer_types) + 1

    def test_it_needs_a_token_with_both_rights(self, node, tiny):
        both, asks, watches = (name * 16 for name in "baw")
        access = Access(predict_tokens=[both, asks], watch_tokens=[both, watches])
        with LocalServer(tiny, access=access) as server:
            assert lines_of(node(server.address, S1_TOKEN=both))[-1].startswith("decision: ")
            assert "UNAUTHENTICATED" in complaint(node(server.address))
            for token in (asks, watches):
                assert "PERMISSION_DENIED" in complaint(node(server.address, S1_TOKEN=token))
            assert both not in complaint(node(server.address, S1_TOKEN=f"{both}\n"))

    def test_an_unreachable_server_is_one_line(self, node, unreachable):
        assert re.match(f"{unreachable}: .*UNAVAILABLE", complaint(node(unreachable)))


def agent(address, *flags):
    command = aimed_at(address, typed("python examples/agent/agent.py"))
    return run(f"{command} {shlex.join(map(str, flags))}")


def watched_agent(client, address, *flags):
    """Gives its result, and the answers of each request that it made."""
    with subscribed(client, ["decision"]) as stream:
        result = agent(address, *flags)
        client.predict([{"id": "q", "options": [{"id": "o"}]}], text="x", request_id="end")
        rounds = []
        while (record := next(stream)).request_id != "end":
            rounds.append(record.decision.answers)
    return result, rounds


def account_controls():
    """What the bundled page calls each control that can be clicked, in order."""
    sections = re.findall("<legend>(.*?)</legend>(.*?)</fieldset>", ACCOUNT_PAGE, re.S)
    return [
        f"{legend} > {label}"
        for legend, buttons in sections
        for label in re.findall("<button>(.*?)</button>", buttons)  # The others have attributes.
    ]


def write_page(folder, body):
    """Its status line gives the `id` of what was clicked."""
    page = folder / "page.html"
    page.write_text(
        f'<meta charset="utf-8"><p role="status" id="said">Nothing has been clicked.</p>{body}'
        "<script>onclick = (event) => said.textContent = event.target.id</script>"
    )
    return page


@pytest.mark.slow
@needs_chromium
class TestAgent:
    def test_it_offers_every_control_once_and_clicks_the_servers_choice(self, client, address):
        result, (groups, [final]) = watched_agent(client, address, "--min-confidence=0")
        controls = account_controls()
        offered = [int(option) for group in groups for option in group.probabilities]
        assert sorted(offered) == list(range(len(controls))) and len(controls) > 26
        assert all(len(group.probabilities) <= 26 for group in groups)
        assert set(final.probabilities) == {group.choice for group in groups}
        assert lines_of(result)[-1] == f"The page says: You clicked {controls[int(final.choice)]}."

    def test_it_hands_over_below_the_lower_of_the_winners_confidences(self, client, address):
        _, (groups, [final]) = watched_agent(client, address)
        [won] = [group for group in groups if group.choice == final.choice]
        weakest = min(won, final, key=lambda answer: answer.confidence)
        sure = agent(address, "--min-confidence", weakest.confidence - 1e-4)
        assert lines_of(sure)[0].startswith("Clicked ")

        unsure = agent(address, "--min-confidence", weakest.confidence + 1e-4)
        _, *listed, said = lines_of(unsure, HANDED_OVER)
        assert said == NOTHING_CLICKED
        likeliest = sorted(weakest.probabilities, key=weakest.probabilities.get, reverse=True)[:3]
        for line, option in zip(listed, likeliest, strict=True):
            label = account_controls()[int(option)].split(" > ")[1]
            assert f'{weakest.probabilities[option]:.1%} button "{label}' in line

    def test_27_namesakes_stay_distinct_and_none_is_alone(self, client, address, tmp_path):
        page = write_page(tmp_path, "".join(f'<button id="{n}">Edit</button>' for n in range(27)))
        result, (groups, [final]) = watched_agent(
            client, address, "--page", page, "--min-confidence=0"
        )
        assert sorted(len(group.probabilities) for group in groups) == [13, 14]
        clicked, said = lines_of(result)
        assert clicked.startswith(f'Clicked button "Edit ({int(final.choice) + 1} of 27)"')
        assert said == f"The page says: {final.choice}"

    def test_a_lone_control_is_handed_over_and_printed_safely(self, address, tmp_path):
        page = write_page(tmp_path, '<a href="#">Pay\x1b[2J\u202e</a><p role="status">\x1b[1m</p>')
        assert lines_of(agent(address, "--page", page), HANDED_OVER)[1:] == [
            r'  100.0% link "Pay\x1b[2J\u202e"',
            NOTHING_CLICKED,
            r"The page says: \x1b[1m",
        ]

    def test_a_page_with_nothing_to_click_is_one_line(self, address, tmp_path):
        page = write_page(tmp_path, "<button disabled>Pay</button><button hidden>Go</button>")
        assert "no visible, enabled controls" in complaint(agent(address, "--page", page))

    def test_a_missing_page_is_one_line(self, address, tmp_path):
        assert "FILE_NOT_FOUND" in complaint(agent(address, "--page", tmp_path / "missing.html"))

    def test_an_unreachable_server_is_one_line(self, unreachable):
        assert complaint(agent(unreachable)).startswith(f"{unreachable}: UNAVAILABLE")


def test_doubt_in_the_winners_group_or_in_the_final_decides(client):
    choose = runpy.run_path(str(ROOT / "examples/agent/agent.py"))["choose"]
    options = [Option(id=str(number)) for number in range(27)]
    deciders = set()
    with subscribed(client, ["decision"]) as stream:
        for seed in range(40):  # Until the random model has given both cases.
            answer = choose(client, png(64, 64, seed), f"Open order {seed}", options)
            groups, [final] = (next(stream).decision.answers for _ in range(2))
            [won] = [group for group in groups if group.choice == final.choice]
            assert answer.choice == final.choice
            assert answer.confidence == min(won.confidence, final.confidence)
            deciders.add("group" if won.confidence < final.confidence else "final")
            if len(deciders) == 2:
                break
    assert deciders == {"group", "final"}
