"""Opens a page in headless Chromium and takes the next step towards a goal, if it is sure."""

import argparse
import io
import json
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from itertools import count, cycle, pairwise
from pathlib import Path
from typing import NamedTuple

import grpc
from PIL import Image, ImageDraw
from playwright.sync_api import ElementHandle, Locator, Page, sync_playwright
from playwright.sync_api import Error as BrowserError

from s1_client import Client, Option, Question

# Cua-S1 was trained with these limits, and with these names for the task and for ARIA's roles.
MAX_CONTROLS, MAX_OPTIONS, MAX_VALUES = 11, 26, 3
TASK = {"app": "cua_bench_basic", "task_family": "multi_step_submit"}
FINISH_LABEL = "Finish - task complete"
ROLES = {
    "button": "Button",
    "link": "Link",
    "switch": "Switch",
    "tab": "Tab",
    "menuitem": "Menuitem",
    "slider": "Slider",
    "textbox": "Edit",
    "searchbox": "Edit",
    "spinbutton": "Edit",
    "checkbox": "CheckBox",
    "radio": "RadioButton",
    "combobox": "Select",
}

TIMEOUT_SECONDS = 120
HANDED_OVER = 3  # This is an exit status. 1 is a failure, and 2 a wrong command line.
COLOURS = "crimson", "royalblue", "green", "darkorange", "darkviolet", "teal"
READ_ELEMENT = """element => {
  const {left, top, right, bottom} = element.getBoundingClientRect();
  const isToggle = element.matches("input[type=checkbox], input[type=radio]");
  const checked = isToggle ? element.checked : element.ariaChecked ?? element.ariaPressed;
  const value = element.matches("input, textarea, select") ? element.value : null;
  const isSecret = element.matches("input[type=password]");
  const shown = JSON.stringify(isSecret ? "*".repeat(value.length) : value);
  return {
    box: [left + scrollX, top + scrollY, right + scrollX, bottom + scrollY].map(Math.round),
    state: checked !== null ? ` checked=${checked}` : value !== null ? ` value=${shown}` : "",
    text: element.matches(":read-write") ? value ?? element.innerText : null,
  };
}"""


class Control(NamedTuple):
    role: str
    label: str
    element: ElementHandle  # A locator would find another element if the page changed meanwhile.
    box: list[int]  # The corners are [x0, y0, x1, y1], in pixels of the whole page.
    state: str  # A tree's line has this after the label. A password is masked in it.
    text: str | None  # It is None unless the control can be typed into.


class Step(NamedTuple):
    action: str
    control: Control | None = None
    entity_id: str = ""


class Decision(NamedTuple):
    step: Step
    confidence: float
    ranking: list[tuple[Step, float]]  # Each step has its probability, and the likeliest is first.


def find_controls(page: Page) -> list[Control]:
    """Returns the visible, enabled controls in the page's order."""
    enabled = reduce(Locator.or_, (page.get_by_role(role, disabled=False) for role in ROLES))
    locators = enabled.filter(visible=True).all()
    nodes = [locator.aria_snapshot_json()[0] for locator in locators]
    names = [node.get("name", "Unnamed") for node in nodes]
    totals, seen, controls = Counter(names), Counter[str](), []
    for locator, node, name in zip(locators, nodes, names, strict=True):
        seen[name] += 1
        # The model never sees ids, so controls with one name need different labels.
        label = f"{name} ({seen[name]} of {totals[name]})" if totals[name] > 1 else name
        element = locator.element_handle()
        details = element.evaluate(READ_ELEMENT)
        controls.append(Control(ROLES[node["role"]], label, element, **details))
    return controls


def entities(goal: str) -> dict[str, str]:
    """Maps entity ids to the goal's quoted values. The model matches the two by their order."""
    return {f"val_{index}": value for index, value in enumerate(re.findall('"([^"]+)"', goal))}


def steps_for(controls: list[Control], goal: str) -> list[Step]:
    steps = []
    for control in controls:
        for entity_id, value in entities(goal).items():
            # Training never offered a field the value that it already held.
            if control.text not in (None, value):
                steps.append(Step("fill", control, entity_id))
        steps += Step("click", control), Step("skip", control)
    return [*steps, Step("done")]


def split(controls: list[Control], goal: str) -> list[list[Control]]:
    """Returns the fewest even runs of controls that each fit in one question."""
    for num_groups in count(1):
        cuts = [len(controls) * index // num_groups for index in range(num_groups + 1)]
        groups = [controls[start:end] for start, end in pairwise(cuts)]
        if all(len(g) <= MAX_CONTROLS and len(steps_for(g, goal)) <= MAX_OPTIONS for g in groups):
            return groups


def write_tree(controls: list[Control]) -> str:
    # Escaping a label makes it read as it does in the options, which the server escapes.
    quoted = partial(json.dumps, ensure_ascii=False)
    return "\n".join(f"- {c.role} {quoted(c.label)}{c.state} @ {c.box}" for c in controls)


def draw_marks(screenshot: bytes, controls: list[Control]) -> Image.Image:
    image = Image.open(io.BytesIO(screenshot)).convert("RGB")
    draw = ImageDraw.Draw(image)
    for number, control, colour in zip(count(1), controls, cycle(COLOURS)):
        draw.rectangle(control.box, outline=colour, width=3)
        # The number goes above the box so as not to hide the label, unless the page ends there.
        x, y = max(control.box[0], 0), max(control.box[1] - 16, 0)
        draw.rectangle((x, y, x + 18, y + 16), fill=colour)
        draw.text((x + 9, y + 8), str(number), fill="white", anchor="mm", font_size=12)
    return image


def ask(client: Client, goal: str, screenshot: bytes | None, controls: list[Control]) -> Decision:
    """Asks one question about these controls alone, on the screenshot or else as a tree."""
    steps, options = steps_for(controls, goal), []
    for index, (action, control, entity_id) in enumerate(steps):
        role, label = (control.role, control.label) if control else ("Button", FINISH_LABEL)
        if screenshot:
            role, label = "Mark", f"mark {controls.index(control) + 1}" if control else label
        options.append(
            Option(id=str(index), role=role, label=label, action=action, entity_id=entity_id)
        )
    state = (
        {"image": draw_marks(screenshot, controls)}
        if screenshot
        else {"text": write_tree(controls)}
    )
    question = Question(id="next", goal=goal, options=options)
    [answer] = client.predict([question], **state, **TASK, timeout=TIMEOUT_SECONDS).answers
    odds = [(step, answer.probabilities[str(index)]) for index, step in enumerate(steps)]
    ranking = sorted(odds, key=lambda pair: -pair[1])
    return Decision(steps[int(answer.choice)], answer.confidence, ranking)


def choose(
    decide: Callable[[list[Control]], Decision], controls: list[Control], goal: str
) -> Decision:
    decisions = [decide(group) for group in split(controls, goal)]
    if len(decisions) == 1:
        return decisions[0]

    # Each group's probabilities sum to 1 however poor its options, so only a final compares them.
    # A group that would skip or finish still sends the control that it would soonest act on.
    finalists = [
        next(step.control for step, _ in decision.ranking if step.action in ("fill", "click"))
        for decision in decisions
    ]
    final = choose(decide, finalists, goal)
    if final.step.control is None:
        return final
    # An easy final hides a close call in the winner's group. Doubt among the losers is harmless.
    earlier = decisions[finalists.index(final.step.control)]
    if earlier.step != final.step:
        return final._replace(confidence=0.0)
    return min(final, earlier, key=lambda decision: decision.confidence)


def printable(text: str) -> str:
    """A page's text may hold escape codes, which a terminal would obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe(step: Step, goal: str) -> str:
    if step.control is None:
        return "finish, as the task is complete"
    value = f' with "{entities(goal)[step.entity_id]}"' if step.entity_id else ""
    return printable(f'{step.action} {step.control.role} "{step.control.label}"{value}')


def act(page: Page, client: Client, goal: str, min_confidence: float, as_tree: bool) -> int:
    """Returns the exit status."""
    controls = find_controls(page)
    if not controls:
        sys.exit("The page has no visible, enabled controls.")
    screenshot = None if as_tree else page.screenshot(full_page=True)
    step, confidence, ranking = choose(partial(ask, client, goal, screenshot), controls, goal)

    if confidence < min_confidence or step.action == "skip":
        reason = "Not sure" if confidence < min_confidence else "The model would skip"
        print(f"{reason} (confidence {confidence:.2f}), so a person should choose. The likeliest:")
        for candidate, probability in ranking[:3]:
            print(f"  {probability:6.1%} {describe(candidate, goal)}")
        return HANDED_OVER
    if step.action == "fill":
        step.control.element.fill(entities(goal)[step.entity_id])
    elif step.action == "click":
        step.control.element.click()
    print(f"Chose to {describe(step, goal)} (confidence {confidence:.2f}).")
    return 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("goal", help="put any text to type in double quotes")
    parser.add_argument("--address", default="127.0.0.1:50051", help="default: %(default)s")
    parser.add_argument("--min-confidence", type=float, default=0.5, help="default: %(default)s")
    bundled = Path(__file__).with_name("account.html")
    parser.add_argument("--page", type=Path, default=bundled, help="default: account.html")
    parser.add_argument("--tree", action="store_true", help="send a tree instead of a screenshot")
    arguments = parser.parse_args()
    if len(entities(arguments.goal)) > MAX_VALUES:
        parser.error(f"the goal may quote at most {MAX_VALUES} values")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    try:
        with Client(arguments.address) as client, sync_playwright() as playwright:
            # With no path, Playwright starts the Chromium that it has downloaded.
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 800, "height": 512})
            page.goto(arguments.page.resolve().as_uri())
            status = act(page, client, arguments.goal, arguments.min_confidence, arguments.tree)
            for text in page.get_by_role("status").all_inner_texts():
                print(f"The page says: {printable(text)}")
            return status
    except grpc.RpcError as error:
        sys.exit(f"{arguments.address}: {error.code().name}: {printable(error.details() or '')}")
    except BrowserError as error:
        sys.exit(printable(error.message.splitlines()[0]))


if __name__ == "__main__":
    sys.exit(main())
