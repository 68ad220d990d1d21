"""The labelling page, in a real browser."""

import json
import os
import shutil

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from rwkv_rlhf.cli.label import build_queue
from rwkv_rlhf.options.commands import LabelOptions
from rwkv_rlhf.serve.labelling.routes import build_label_app
from tests.helpers import write_rows
from tests.images.helpers import picture
from tests.serve.helpers import running

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=document.title='broken'><b>粗体</b></div><script>1</script>"
REPLIES = [f"<think>Let me see.</think>{MARKUP}", "很长" * 400 + "x" * 400]
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    """Not for the module, as Playwright's event loop would stay on this thread for other tests."""
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        assert not os.environ.get("RWKV_RLHF_REQUIRE_BROWSER"), "there is no chromium"
        pytest.skip("needs chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet).new_page()


@pytest.fixture
def queue_of(tmp_path):
    rows = [
        {"prompt": f"{MARKUP} {n}", "responses": REPLIES, "scores": [98.75, 0]} for n in range(6)
    ]
    data = str(write_rows(tmp_path / "candidates.jsonl", rows))
    return lambda: build_queue(LabelOptions(data=[data], to=f"{tmp_path}/labels.db"))


def sign_in(page, url):
    page.goto(url)
    page.get_by_label("Your name").fill("Tester")
    page.keyboard.press("Enter")


def expect_done(page, count):
    expect(page.get_by_role("status")).to_have_text(f"{count} done, {6 - count} left")


def test_keys_mouse_comment_undo_reload_and_export(page, queue_of):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with running(build_label_app(queue_of(), "")) as url:
        with page.expect_response("**/label/next") as first:
            sign_in(page, url)
        expect_done(page, 0)
        assert "98.75" not in first.value.text()
        assert MARKUP in page.locator("#prompt").inner_text() and page.title() != "broken"
        assert page.locator("main img, main b, main script").count() == 0
        expect(page.get_by_text("Let me see.")).to_be_hidden()
        page.get_by_text("Reasoning").click()
        expect(page.get_by_text("Let me see.")).to_be_visible()

        page.keyboard.press("1" if "很长" in page.locator("#left").inner_text() else "2")
        expect_done(page, 1)
        page.keyboard.type("cbut 12 is 粗\n")  # in the comment, no key answers
        page.get_by_role("button", name="Both bad").dblclick(delay=150)
        expect_done(page, 2)
        page.keyboard.press("u")
        expect(page.get_by_label("Comment")).to_have_value("but 12 is 粗")
        page.keyboard.press("t")
        expect_done(page, 2)

        shown = page.locator("#pair").inner_text()
        page.reload()
        expect_done(page, 2)
        assert page.locator("#pair").inner_text() == shown
        page.set_viewport_size({"width": 360, "height": 640})
        assert page.evaluate("[main, document.body].every(x => x.scrollWidth <= x.clientWidth)")
        expect(page.get_by_role("button", name="Skip")).to_be_in_viewport(ratio=1)
        for count in range(3, 7):
            page.keyboard.press("s")
            expect_done(page, count)
        expect(page.get_by_text("Nothing is left")).to_be_visible()

        with page.expect_download() as download:
            page.get_by_role("button", name="Export").click()
        won, tie = map(json.loads, download.value.path().read_text().splitlines())
    assert won[{"first": "response_a", "second": "response_b"}[won["winner"]]] == REPLIES[1]
    assert (tie["winner"], tie["comment"], tie["labeller"]) == ("tie", "but 12 is 粗", "Tester")
    assert all(address.startswith(url) for address in requested)


def test_images_stand_at_their_marks(page, tmp_path):
    picture(0, (12, 9)).save(tmp_path / "first.png")
    picture(1, (2000, 500)).save(tmp_path / "second.tiff")  # which no browser shows
    row = {"prompt": "Is <image> older than <image>?", "images": ["first.png", "second.tiff"]}
    data = str(write_rows(tmp_path / "pictures.jsonl", [row | {"responses": ["Yes.", "No."]}]))
    queue = build_queue(LabelOptions(data=[data], to=f"{tmp_path}/labels.db"))
    with running(build_label_app(queue, "")) as url:
        sign_in(page, url)
        parts = page.locator("#prompt .text, #prompt img")
        expect(parts).to_have_text(["Is", "", "older than", "", "?"])
        expect(parts.nth(1)).to_have_js_property("naturalWidth", 12)
        expect(parts.nth(3)).to_have_js_property("naturalWidth", 1280)


def test_it_waits_for_a_server_that_is_gone_and_asks_for_a_key(page, queue_of):
    with running(build_label_app(queue_of(), "")) as url:
        sign_in(page, url)
        expect_done(page, 0)
    page.keyboard.press("1")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect_done(page, 0)
    with running(build_label_app(queue_of(), "sesame"), int(url.rpartition(":")[2])):
        page.keyboard.press("1")
        page.get_by_label("The server's key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_be_hidden()
        page.keyboard.press("1")
        expect_done(page, 1)


def test_a_page_of_another_origin_can_neither_read_nor_post(page, queue_of):
    attempts = """async ([url, digest]) => {
        const body = JSON.stringify({labeller: "x", pair: 1, digest, choice: "left"});
        const headers = {"Content-Type": "application/json"};
        await fetch(`${url}/label/answer`, {method: "POST", body, mode: "no-cors"}).catch(() => 0);
        const post = {method: "POST", body, headers};
        const calls = [[`${url}/label/answer`, post], [`${url}/label/export`]];
        return Promise.all(calls.map((call) => fetch(...call).then(() => "read", () => "refused")));
    }"""
    queue = queue_of()
    with running(build_label_app(queue, "")) as url, running(FastAPI()) as other:
        page.goto(other)
        given = [url, queue.database.pair(1).digest]
        assert page.evaluate(attempts, given) == ["refused"] * 2 and not queue.database.answers()
        page.goto(f"{url}/health")
        assert page.evaluate(attempts, given) == ["read"] * 2 and queue.database.answers()
