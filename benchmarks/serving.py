"""Compares a served reward model's throughput with offline scoring, and overloads its queue."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import psutil

from benchmarks.common import fixtures, interleaved, report
from benchmarks.reward_step import build
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.text import ChatFormat, WorldTokenizer
from rwkv_rlhf.text.messages import as_json

CLIENTS, QUEUE, RECORDS = 32, 32, 96


async def post(port: int, body: bytes) -> tuple[int, dict]:
    """Posts to /score over a raw socket, and returns the response's status and JSON.

    An HTTP client library would take CPU time away from the server that is being measured.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /score HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    status, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
    content = await reader.readexactly(int(re.search(rb"content-length: (\d+)", rest)[1]))
    writer.close()
    return int(status.split()[1]), json.loads(content)


async def post_all(port: int, bodies: list[bytes], clients: int) -> list[tuple[int, dict]]:
    free = asyncio.Semaphore(clients)

    async def when_free(body: bytes) -> tuple[int, dict]:
        async with free:
            return await post(port, body)

    return await asyncio.gather(*map(when_free, bodies))


def serving() -> None:
    model = build(7, 65536)
    model.rwkv.use_tokenizer(WorldTokenizer())
    model.rwkv.chat_format = ChatFormat(WorldTokenizer(), "chat")
    records = read_records(f"{fixtures()}/data/hh/val.jsonl.gz", PREFERENCE)[:RECORDS]
    rows = [
        {"prompt": as_json(x.prompt), "responses": [*map(as_json, x.responses)]} for x in records
    ]
    bodies = [json.dumps(row).encode() for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/rm")
        command = [sys.executable, "-m", "rwkv_rlhf", "serve", f"--model={folder}/rm", "--port=0"]
        server = psutil.Popen([*command, f"--max_queue={QUEUE}"], stderr=subprocess.PIPE, text=True)
        try:
            port = next(int(x[1]) for line in server.stderr if (x := re.search(r"1:(\d+)$", line)))

            def served() -> list[float]:
                answers = asyncio.run(post_all(port, bodies, CLIENTS))
                return [score for _, answer in answers for score in answer["scores"]]

            def offline() -> list[float]:
                return model.score_heads(records)[:, 0].tolist()

            gap = max(abs(a - b) for a, b in zip(served(), offline(), strict=True))
            seconds = interleaved({"offline": offline, "served": served}, 5)
            row = (*seconds.values(), seconds["offline"] / seconds["served"], f"{gap:.0e}")
            header = ("Offline, s", "Served, s", "Share of the offline rate", "Largest gap")
            report(f"{RECORDS} HH pairs, from {CLIENTS} clients", header, [row])

            floods = [("Before", "", "", server.memory_info().rss // 2**20)]
            for number in range(1, 5):
                flood = (bodies * 4)[: 10 * QUEUE]
                counts = Counter(x for x, _ in asyncio.run(post_all(port, flood, len(flood))))
                floods.append((number, counts[200], counts[429], server.memory_info().rss // 2**20))
            header = ("Flood", "200", "429", "Resident MiB")
            report(f"{10 * QUEUE} requests at once, for a queue of {QUEUE}", header, floods)
        finally:
            server.kill()
