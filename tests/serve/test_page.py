"""The labelling page, in real browsers."""

import json
import threading

import anyio
import pytest
from fastapi.responses import HTMLResponse
from selenium.webdriver.common.keys import Keys

from rwkv_rlhf.cli.label import build_queue
from rwkv_rlhf.options.commands import LabelOptions
from rwkv_rlhf.serve.labelling.routes import build_label_app
from tests.helpers import write_rows
from tests.images.helpers import picture
from tests.serve.browser import Page, launch
from tests.serve.helpers import running, wait_until

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=document.title='broken'><b>粗体</b></div><script>1</script>"
REPLIES = [f"<think>Let me see.</think>{MARKUP}", "很长" * 400 + "x" * 400]
MARKDOWN = """# Prices
| Item | Cost |
|---|--:|
| **Lamp** | `9` |

```python
print("<b>")
```
![a chart](http://127.0.0.1:9/chart.png) and [a link](javascript:alert(1))

[hidden]: http://127.0.0.1:9/note"""
CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"item": "<b>灯</b>"}}}
CALLING = [
    {
        "role": "assistant",
        "reasoning_content": "I should ask.",
        "content": "",
        "tool_calls": [CALL],
    },
    {"role": "tool", "content": "**9**"},
    {"role": "assistant", "content": "It is 9."},
]
RICH = {"prompt": "What is the price?", "responses": [MARKDOWN, CALLING]}
# The lowest ratio of any text to its background, as WCAG defines it.
LOWEST_CONTRAST = """
const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((x) => x / 255)
  .map((x) => x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4)
  .reduce((sum, x, at) => sum + x * [0.2126, 0.7152, 0.0722][at], 0);
const behind = (x) => getComputedStyle(x).backgroundColor === "rgba(0, 0, 0, 0)"
  ? behind(x.parentElement) : getComputedStyle(x).backgroundColor;
const ratio = (x, part) => {
  const style = getComputedStyle(x, part);
  const [a, b] = [style.color, behind(x)].map((colour) => luminance(colour) + 0.05);
  return style.opacity < 1 ? 0 : Math.max(a / b, b / a);
};
const texts = [...document.querySelectorAll("body *:not(:disabled, :disabled *, progress)")];
return Math.min(...texts.map((x) => ratio(x)), ratio(comment, "::placeholder"));
"""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def page(request, tmp_path_factory):
    """Each test's server has its own port, and so its own storage in the browser."""
    downloads = tmp_path_factory.mktemp("downloads")
    with launch(request.param, downloads) as driver:
        yield Page(driver, downloads)


@pytest.fixture
def queue_of(tmp_path):
    def build(*rows):
        plain = [{"prompt": f"{MARKUP} {n}", "responses": REPLIES} for n in range(6)]
        rows = rows or [row | {"scores": [98.75, 0]} for row in plain]
        data = str(write_rows(tmp_path / "candidates.jsonl", rows))
        return build_queue(LabelOptions(data=[data], to=f"{tmp_path}/labels.db"))

    return build


def stored(queue):
    return [(row["winner"], row["comment"]) for row in queue.database.rows()]


def test_keys_mouse_comment_reload_and_export(page, queue_of):
    with running(build_label_app(queue_of(), "")) as url:
        page.sign_in(url)
        page.wait_until_done(0)
        assert "98.75" not in page.driver.page_source
        assert MARKUP in page["#prompt"].text and page.driver.title != "broken"
        assert not page.texts("main img, main b, main script")
        assert "Let me see." not in page["#replies"].text
        page["summary"].click()
        assert "Let me see." in page["#replies"].text

        page.type("1" if "很长" in page["#left"].text else "2")
        page.wait_until_done(1)
        page.type("cbut 12 is 粗", Keys.ENTER)  # in the comment, no key answers
        shown = page["#pair"].text
        page.driver.refresh()
        page.wait_until_done(1)
        assert (page["#pair"].text, page.comment()) == (shown, "but 12 is 粗")
        page["[data-choice='both bad']"].click()
        page.wait_until_done(2)
        russian_s = "document.body.dispatchEvent(new KeyboardEvent('keydown', arguments[0]))"
        page.run(russian_s, {"key": "ы", "code": "KeyS", "bubbles": True})
        page.wait_until_done(3)
        page.type("cUnclear.", Keys.ENTER)
        for count in range(4, 7):
            page.type("s")
            page.wait_until_done(count)
        assert "Nothing is left" in page["#finished"].text

        page["#export"].click()
        file = page.downloads / "labels.jsonl"
        wait_until(lambda: file.exists() and file.read_text().count("\n") == 3)
    won, bad, skipped = map(json.loads, file.read_text().splitlines())
    assert won[{"first": "response_a", "second": "response_b"}[won["winner"]]] == REPLIES[1]
    assert (bad["winner"], bad["comment"], bad["labeller"]) == (
        "both bad",
        "but 12 is 粗",
        "Tester",
    )
    assert (skipped["winner"], skipped["comment"]) == ("skip", "Unclear.")


def test_undo_brings_back_each_answer_and_comment(page, queue_of):
    answers = {"t": "tie", "s": "skip", "b": "both bad"}
    with running(build_label_app(queue := queue_of(), "")) as url:
        page.sign_in(url)
        for count, key in enumerate(answers):
            page.wait_until_done(count)
            page.type(f"cNote {key}", Keys.ENTER, key)
        page.wait_until_done(3)
        page.type("cUnsent", Keys.ENTER)
        for count in (2, 1, 0):
            page.type("u")
            page.wait_until_done(count)
        assert not stored(queue)
        for count, (key, choice) in enumerate(answers.items(), 1):
            assert page["[aria-pressed=true]"].get_attribute("data-choice") == choice
            assert page.comment() == f"Note {key}"
            page.type(key)
            page.wait_until_done(count)
        assert page.comment() == "Unsent" and not page.texts("[aria-pressed=true]")
        assert stored(queue) == [(choice, f"Note {key}") for key, choice in answers.items()]


def test_each_action_counts_once(page, queue_of):
    app, may_answer = build_label_app(queue := queue_of(), ""), threading.Event()
    lose_a_response = """const real = window.fetch;
    window.fetch = (...given) => real.apply(window, given).then(() => {
        window.fetch = real;
        throw new TypeError();
    });"""
    press_when_a_pair_appears = """new MutationObserver((_, observer) => {
        observer.disconnect();
        setTimeout(() => document.body.dispatchEvent(
            new KeyboardEvent("keydown", {key: "b", bubbles: true})));
    }).observe(document.getElementById("left"), {childList: true});"""

    async def slow(scope, receive, send):
        if scope.get("path") == "/label/answer":
            await anyio.to_thread.run_sync(may_answer.wait, 60)
        await app(scope, receive, send)

    with running(slow) as url:
        page.sign_in(url)
        page.wait_until_done(0)
        page.run(press_when_a_pair_appears)
        page.type("tb")
        page.wait_for("#waiting", "Waiting")
        may_answer.set()
        page.wait_until_done(1)
        assert not page["#waiting"].text and stored(queue) == [("tie", "")]
        for key, done in (("t", 2), ("u", 1)):
            page.run(lose_a_response)
            page.type(key)
            page.wait_for("#error", "repeat your last action")
            page.type(key)
            page.wait_until_done(done)
            assert len(stored(queue)) == done and "saved already" in page["#notice"].text


def test_markdown_and_tool_calls_can_be_read_in_any_window(page, queue_of):
    with running(build_label_app(queue_of(RICH), "")) as url:
        page.sign_in(url)
        page.wait_until_done(0)
        assert page.texts("td") == ["Lamp", "9"] and page.texts("main strong") == ["Lamp"]
        assert page["td + td"].value_of_css_property("text-align") == "right"
        assert page.texts("pre code") == ['print("<b>")'] and not page.texts("main :is(a, img, b)")
        for text in ("look_up", '"item": "<b>灯</b>"', "**9**", "chart.png", "9/note"):
            assert text in page["#replies"].text
        fetched = page.run("return performance.getEntriesByType('resource').map((x) => x.name)")
        assert fetched and all(address.startswith(url) for address in fetched)
        for scheme in ("dark", "light"):
            page.run(f"document.documentElement.style.colorScheme = '{scheme}'")
            assert page.run(LOWEST_CONTRAST) >= 4.5
        page.type("p")
        assert not page.texts("td") and "| **Lamp** | `9` |" in page["#replies"].text


def test_nothing_overflows_a_narrow_window(page, queue_of):
    with running(build_label_app(queue_of(), "")) as url:
        page.sign_in(url)
        page.wait_until_done(0)
        page.driver.set_window_size(500, 700)
        page.run("document.body.style.width = '360px'")  # no desktop window is as narrow
        assert page.run("return [main, document.body].every(x => x.scrollWidth <= x.clientWidth)")
        assert page.run("return controls.getBoundingClientRect().bottom <= innerHeight + 1")


def test_images_stand_at_their_marks_and_open_at_full_size(page, queue_of, tmp_path):
    picture(0, (12, 9)).save(tmp_path / "first.png")
    picture(1, (2000, 500)).save(tmp_path / "second.tiff")  # which no browser shows
    row = {"prompt": "Is <image> older than <image>?", "images": ["first.png", "second.tiff"]}
    with running(build_label_app(queue_of(row | {"responses": ["Yes.", "No."]}), "")) as url:
        page.sign_in(url)
        page.wait_until_done(0)
        assert page.texts("#prompt :is(.text, img)") == ["Is", "", "older than", "", "?"]
        widths = "return [...document.images].map((x) => x.naturalWidth)"
        wait_until(lambda: page.run(widths) == [12, 1280, 0])
        page["#prompt .picture ~ .picture"].click()
        wait_until(lambda: page["#full-image"].size["width"] == 2000)
        page.type("t", Keys.ESCAPE)  # no key answers behind the image
        wait_until(lambda: not page["#viewer"].is_displayed())
        assert "0 done" in page["#count"].text


def test_it_waits_for_a_server_that_is_gone_and_asks_for_a_key(page, queue_of):
    with running(build_label_app(queue_of(), "")) as url:
        page.sign_in(url)
        page.wait_until_done(0)
    page.type("1")
    page.wait_for("#error", "does not answer")
    with running(build_label_app(queue_of(), "сезам"), int(url.rpartition(":")[2])):
        page.type("1")
        page.wait_for("#error", "needs its key")
        page.type("barley", Keys.ENTER)
        page.wait_for("#error", "key is wrong")
        page.type("сезам", Keys.ENTER)
        wait_until(lambda: not page["#error"].text)
        page.wait_until_done(0)
        page.type("1")
        page.wait_until_done(1)


def test_a_page_of_another_origin_can_neither_read_nor_post(page, queue_of):
    attempts = """return (async (url, digest) => {
        const body = JSON.stringify({labeller: "x", pair: 1, digest, choice: "left", actions: 0});
        const headers = {"Content-Type": "application/json"};
        await fetch(`${url}/label/answer`, {method: "POST", body, mode: "no-cors"}).catch(() => 0);
        const post = {method: "POST", body, headers};
        const calls = [[`${url}/label/answer`, post], [`${url}/label/export`]];
        return Promise.all(calls.map((call) => fetch(...call).then(() => "read", () => "refused")));
    })(...arguments)"""
    queue, elsewhere = queue_of(), HTMLResponse("Another site")
    with running(build_label_app(queue, "")) as url, running(elsewhere) as other:
        page.driver.get(other)
        given = [url, queue.database.pair(1).digest]
        assert page.run(attempts, *given) == ["refused"] * 2 and not queue.database.answers()
        page.driver.get(url)
        assert page.run(attempts, *given) == ["read"] * 2 and queue.database.answers()
