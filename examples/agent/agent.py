"""Opens a page in headless Chromium and clicks the control that serves a goal, if it is sure."""

import argparse
import math
import shutil
import sys
from collections import Counter
from functools import reduce
from pathlib import Path
from typing import Final

import grpc
from playwright.sync_api import ElementHandle, Locator, Page, sync_playwright
from playwright.sync_api import Error as BrowserError

from s1_client import Answer, Client, Option, Question

ROLES: Final = ("button", "link", "checkbox", "radio", "switch", "tab", "menuitem")
MAX_OPTIONS = 26
TIMEOUT_SECONDS = 120
HANDED_OVER = 3  # An exit status. 1 is a failure, and 2 a wrong command line.


def find_controls(page: Page) -> tuple[list[Option], list[ElementHandle]]:
    """In the page's order. An option's id is its place in both lists."""
    enabled = reduce(Locator.or_, (page.get_by_role(role, disabled=False) for role in ROLES))
    controls = enabled.filter(visible=True).all()
    nodes = [control.aria_snapshot_json()[0] for control in controls]
    names = [node.get("name", "Unnamed") for node in nodes]
    totals, seen, options = Counter(names), Counter[str](), []
    for index, (node, name) in enumerate(zip(nodes, names, strict=True)):
        seen[name] += 1
        # The model never sees ids, so controls with one name need different labels.
        label = f"{name} ({seen[name]} of {totals[name]})" if totals[name] > 1 else name
        options.append(Option(id=str(index), role=node["role"], label=label, action="click"))
    # A handle stays with its element. A locator would find another if the page changed meanwhile.
    return options, [control.element_handle() for control in controls]


def choose(client: Client, screenshot: bytes, goal: str, options: list[Option]) -> Answer:
    """Gives the least confident of the answers that the winner won."""
    # Even groups, since an option that was left over would win alone, with a confidence of 1.
    num_groups = math.ceil(len(options) / MAX_OPTIONS)
    questions = [
        Question(id=f"group-{group}", goal=goal, options=options[group::num_groups])
        for group in range(num_groups)
    ]
    # One request computes the screen once for all groups, and the final finds it in the cache.
    answers = client.predict(questions, image=screenshot, timeout=TIMEOUT_SECONDS).answers
    if num_groups == 1:
        return answers[0]

    # Each group's probabilities sum to 1 however poor its options, so only a final compares them.
    won_by = {answer.choice: answer for answer in answers}
    final = choose(client, screenshot, goal, [option for option in options if option.id in won_by])
    # An easy final hides a close call in the winner's group. Doubt among the losers is harmless.
    return min(final, won_by[final.choice], key=lambda answer: answer.confidence)


def printable(text: str) -> str:
    """A page's text may hold escape codes, which a terminal would obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe(option: Option) -> str:
    return f'{option.role} "{printable(option.label)}"'


def act(page: Page, client: Client, goal: str, min_confidence: float) -> int:
    """Gives the exit status."""
    options, elements = find_controls(page)
    if not options:
        sys.exit("The page has no visible, enabled controls.")
    answer = choose(client, page.screenshot(full_page=True), goal, options)
    # A page's only control gets a confidence of 1 whatever the goal, which is no evidence.
    confidence = answer.confidence if len(options) > 1 else 0.0

    if confidence >= min_confidence:
        elements[int(answer.choice)].click()
        print(f"Clicked {describe(options[int(answer.choice)])} (confidence {confidence:.2f}).")
        return 0
    print(f"Not sure (confidence {confidence:.2f}), so a person should choose. The likeliest:")
    for index, probability in Counter(dict(answer.probabilities)).most_common(3):
        print(f"  {probability:6.1%} {describe(options[int(index)])}")
    return HANDED_OVER


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("goal")
    parser.add_argument("--address", default="127.0.0.1:50051", help="default: %(default)s")
    parser.add_argument("--min-confidence", type=float, default=0.5, help="default: %(default)s")
    bundled = Path(__file__).with_name("account.html")
    parser.add_argument("--page", type=Path, default=bundled, help="default: account.html")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    try:
        with Client(arguments.address) as client, sync_playwright() as playwright:
            # With no path, Playwright starts the Chromium that it has downloaded.
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 512, "height": 512})
            page.goto(arguments.page.resolve().as_uri())
            status = act(page, client, arguments.goal, arguments.min_confidence)
            for text in page.get_by_role("status").all_inner_texts():
                print(f"The page says: {printable(text)}")
            return status
    except grpc.RpcError as error:
        sys.exit(f"{arguments.address}: {error.code().name}: {printable(error.details() or '')}")
    except BrowserError as error:
        sys.exit(printable(error.message.splitlines()[0]))


if __name__ == "__main__":
    sys.exit(main())
