"""An ordinary client is served beside many that stall, or that send large images."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import PIL.Image
import pytest
from fastapi import APIRouter
from starlette.responses import StreamingResponse

from rwkv_rlhf import RewardModel
from rwkv_rlhf.serve import guard, image_intake, stalls
from rwkv_rlhf.serve.app import build_app
from rwkv_rlhf.support.images import Image, as_image
from tests.helpers import tiny_reward_model
from tests.images.helpers import encoded, picture, shown, with_vision
from tests.serve.helpers import running, served, wait_until

HEAD = "POST /{} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n"


def two_places():
    router = APIRouter()
    router.add_api_route("/short", lambda: "done", methods=["POST"])
    endless = lambda: StreamingResponse(iter(lambda: "x" * 2**16, None))  # noqa: E731
    router.add_api_route("/endless", endless, methods=["POST"])
    return running(build_app(router, "", max_body_bytes=2**20, max_queue=2))


def connect(stack, url, text):
    address = ("127.0.0.1", int(url.rpartition(":")[2]))
    connection = stack.enter_context(socket.create_connection(address, timeout=30))
    connection.sendall(text.encode())
    return connection


def status_of(url, **options):
    return httpx2.post(f"{url}/short", timeout=60, **options).status_code


def test_unfinished_requests_hold_no_place_and_little_memory(monkeypatch):
    monkeypatch.setattr(guard, "MAX_HELD_BYTES", 2**20)
    large = b"x" * 900_000
    with two_places() as url:
        with ExitStack() as stack:
            for _ in range(50):
                connect(stack, url, HEAD.format("short", 99) + "{")
            connect(stack, url, HEAD.format("short", 2**20) + "x" * 500_000)
            wait_until(lambda: status_of(url, content=large) == 429)
            assert status_of(url) == 200
        wait_until(lambda: status_of(url, content=large) == 200)


def test_clients_that_stall_are_dropped(monkeypatch):
    monkeypatch.setattr(stalls, "CHECK_SECONDS", 0.3)
    with two_places() as url, ExitStack() as stack:
        for start in ("", "POST /sh", HEAD.format("short", 99) + "{"):
            with suppress(ConnectionResetError):
                assert connect(stack, url, start).recv(99) == b""
        dripping = connect(stack, url, HEAD.format("short", 10**6))
        with pytest.raises(ConnectionError):
            wait_until(lambda: not dripping.send(b" "))
        for _ in range(2):  # these take both places, and then read no more
            assert connect(stack, url, HEAD.format("endless", 0)).recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: status_of(url) == 200)


def test_waiting_for_the_model_or_sending_slowly_is_no_stall(monkeypatch):
    monkeypatch.setattr(stalls, "CHECK_SECONDS", 0.3)
    router, never = APIRouter(), threading.Event()
    router.add_api_route("/short", lambda: never.wait(1.2), methods=["POST"])
    slowly = (never.wait(0.02) or b"x" * 16_000 for _ in range(60))
    with running(build_app(router, "", 2**20, 2)) as url:
        assert status_of(url, content=slowly) == 200


@pytest.fixture
def url(tmp_path):
    model = tiny_reward_model()
    with_vision(model.rwkv)
    model.save_pretrained(tmp_path / "rm")
    with served(tmp_path / "rm") as url:
        yield url


def asking(*pictures):
    images = [as_image(each).source for each in pictures]
    return [{"role": "user", "content": "q", "images": images}]


def score(url, prompt):
    return httpx2.post(f"{url}/score", json={"prompt": prompt, "responses": ["a"]}, timeout=60)


def blank(megapixels, colour=0):
    return encoded(PIL.Image.new("1", (1000, 1000 * megapixels), colour))


def test_a_photograph_fits_and_scores_as_in_python(url, tmp_path):
    prompt = asking(encoded(picture(0, (3000, 2000)), "JPEG", quality=90))
    assert len(json.dumps(prompt)) > 6 * 2**20
    expected = RewardModel.from_pretrained(tmp_path / "rm").score(prompt, ["a"]).tolist()
    assert score(url, prompt).json()["scores"] == pytest.approx(expected, abs=1e-5)


def test_too_many_pixels_are_refused_from_the_headers(url, monkeypatch):
    monkeypatch.setattr(Image, "_decode", lambda *_: pytest.fail("It was decoded."))
    refusal = score(url, asking(blank(30), blank(21)))
    assert refusal.status_code == 422 and "51,000,000 pixels" in refusal.text


def test_large_images_are_decoded_one_at_a_time_and_delay_no_one_else(url, monkeypatch):
    decoding, may_go_on, load = [], threading.Event(), Image.load_square

    def held(image, size):
        if image.count_pixels() > 10**6:
            decoding.append(image)
            assert may_go_on.wait(60)
        return load(image, size)

    monkeypatch.setattr(Image, "load_square", held)
    monkeypatch.setattr(image_intake, "MAX_WAITING_PIXELS", 15_000_000)
    with ThreadPoolExecutor(8) as pool:
        flood = [pool.submit(score, url, asking(blank(5))) for _ in range(8)]
        wait_until(lambda: sum(each.done() for each in flood) == 5)
        assert score(url, "q").status_code == score(url, shown(0)).status_code == 200
        assert len(decoding) == 1
        may_go_on.set()
    assert sorted(each.result().status_code for each in flood) == [200] * 3 + [429] * 5
