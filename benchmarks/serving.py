"""Measures real servers on 127.0.0.1: their throughput, their latency, and floods of requests."""

import asyncio
import base64
import io
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import perf_counter

import PIL.Image
import psutil

from benchmarks.common import fixtures, interleaved, report
from benchmarks.reward_step import WIDTH, build
from rwkv_rlhf import RWKV, RewardModel
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.models.vision.model import Vision
from rwkv_rlhf.text import ChatFormat, WorldTokenizer
from rwkv_rlhf.text.messages import as_json

CLIENTS, RECORDS = 32, 96
CHAT = "/v1/chat/completions"


def head(route: str, length: int) -> bytes:
    lines = [f"POST {route} HTTP/1.1", "Host: localhost", "Connection: close"]
    lines += ["Content-Type: application/json", f"Content-Length: {length}", "", ""]
    return "\r\n".join(lines).encode()


async def post(port: int, route: str, body: dict) -> tuple[int, dict]:
    """Posts over a raw socket, and returns the response's status and JSON.

    An HTTP client library would take CPU time away from the server that is being measured.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(head(route, len(data := json.dumps(body).encode())) + data)
        status, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
        content = await reader.readexactly(int(re.search(rb"content-length: (\d+)", rest)[1]))
    finally:
        writer.close()
    return int(status.split()[1]), json.loads(content)


def post_all(port: int, route: str, bodies: Sequence[dict]) -> list[dict]:
    free = asyncio.Semaphore(CLIENTS)

    async def when_free(body: dict) -> dict:
        async with free:
            return (await post(port, route, body))[1]

    async def run() -> list[dict]:
        return await asyncio.gather(*map(when_free, bodies))

    return asyncio.run(run())


def reward_model() -> RewardModel:
    model = build(7, 65536)
    model.rwkv.use_tokenizer(WorldTokenizer())
    model.rwkv.chat_format = ChatFormat(WorldTokenizer(), "chat")
    return model


@contextmanager
def served(model: RewardModel | RWKV) -> Iterator[tuple[psutil.Popen, int]]:
    """Serves a model with the default options, and yields the server's process and its port."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/model")
        command = [sys.executable, "-m", "rwkv_rlhf", "serve", f"--model={folder}/model"]
        server = psutil.Popen([*command, "--port=0"], stderr=subprocess.PIPE, text=True)
        try:
            ports = (re.search(r"1:(\d+)$", line) for line in server.stderr)
            yield server, int(next(filter(None, ports))[1])
        finally:
            server.kill()


def scoring() -> None:
    model = reward_model()
    records = read_records(f"{fixtures()}/data/hh/val.jsonl.gz", PREFERENCE)[:RECORDS]
    rows = [
        {"prompt": as_json(x.prompt), "responses": [*map(as_json, x.responses)]} for x in records
    ]
    with served(model) as (_, port):

        def online() -> list[float]:
            return [
                score for answer in post_all(port, "/score", rows) for score in answer["scores"]
            ]

        def offline() -> list[float]:
            return model.score_heads(records)[:, 0].tolist()

        gap = max(abs(a - b) for a, b in zip(online(), offline(), strict=True))
        seconds = interleaved({"offline": offline, "served": online}, 5)
    row = (*seconds.values(), seconds["offline"] / seconds["served"], f"{gap:.0e}")
    header = ("Offline, s", "Served, s", "Share of the offline rate", "Largest gap")
    report(f"{RECORDS} HH pairs, from {CLIENTS} clients", header, [row])


def question(number: int, max_tokens: int, **settings: object) -> dict:
    messages = [{"role": "user", "content": f"Tell me about the number {number}."}]
    return {"messages": messages, "seed": number, "max_tokens": max_tokens} | settings


def own_settings(number: int) -> dict:
    """Returns settings that differ for each client. Three in four use a filter or a penalty."""
    extra = [{}, {"top_p": 0.9}, {"top_k": 40}, {"presence_penalty": 0.5, "top_p": 0.5}]
    return {"temperature": number / CLIENTS, "stop": [f"END {number}"]} | extra[number % 4]


def chat() -> None:
    same = [question(number, 64) for number in range(CLIENTS)]
    groups = {
        "The same: a temperature": same,
        "The same: top-p and a penalty": [x | own_settings(19) for x in same],
        "All different": [x | own_settings(number) for number, x in enumerate(same)],
    }
    with served(reward_model().rwkv) as (_, port):
        short = partial(post_all, port, CHAT, [question(0, 4)])
        first = interleaved({"": short}, 1)[""]
        calls = {name: partial(post_all, port, CHAT, bodies) for name, bodies in groups.items()}
        tokens = {
            name: sum(x["usage"]["completion_tokens"] for x in run()) for name, run in calls.items()
        }
        rates = {name: tokens[name] / seconds for name, seconds in interleaved(calls, 7).items()}
        alone = interleaved({"": short}, 15)[""]

        async def beside_a_long_one() -> float:
            long = asyncio.create_task(post(port, CHAT, question(1, 30_000, temperature=1.3)))
            await asyncio.sleep(0.5)
            seconds = await asyncio.to_thread(interleaved, {"": short}, 15)
            assert not long.done()
            return seconds[""]

        beside = asyncio.run(beside_a_long_one())
    rows = [(name, rate, rates["All different"] / rate) for name, rate in rates.items()]
    report(
        f"{CLIENTS} clients' settings", ("", "Tokens a second", "All different, as a share"), rows
    )
    cases = {"Alone": alone, "As the first request": first, "Beside a long request": beside}
    rows = [(name, seconds, seconds / alone) for name, seconds in cases.items()]
    report("A request for 4 tokens", ("", "Seconds", "Times"), rows)


def floods() -> None:
    model = reward_model()
    model.rwkv.attach_vision(Vision.new("scratch", None, None, WIDTH))
    PIL.Image.new("I;16", (7000, 7000)).save(png := io.BytesIO(), "PNG")  # the costliest kind
    image = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    ordinary = {"prompt": "Hello.", "responses": ["Hello."]}
    large = ordinary | {"prompt": [{"role": "user", "content": "What?", "images": [image]}]}

    async def send_an_image() -> int:
        return (await post(port, "/score", large))[0]

    async def stall() -> str:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(head("/score", 2**25) + b" " * 2**20)
        with suppress(ConnectionError):
            await reader.read()
        writer.close()
        return "dropped"

    async def watch(client: object, count: int) -> tuple[object, ...]:
        flood, peak, waits = asyncio.gather(*(client() for _ in range(count))), 0, []
        while not waits or not flood.done():
            start = perf_counter()
            assert (await post(port, "/score", ordinary))[0] == 200
            waits.append(perf_counter() - start)
            peak = max(peak, server.memory_info().rss // 2**20)
            await asyncio.sleep(0.02)
        return str(dict(Counter(await flood))), peak, sorted(waits)[len(waits) // 2], max(waits)

    with served(model) as (server, port):
        rows = [("None", *asyncio.run(watch(stall, 0)))]
        rows.append(("500 images of 49 million pixels", *asyncio.run(watch(send_an_image, 500))))
        rows.append(("500 bodies that stall after 1 MiB", *asyncio.run(watch(stall, 500))))
    header = ("Flood", "Outcomes", "Peak MiB", "An ordinary request, s", "Its longest")
    report("Floods", header, rows)
