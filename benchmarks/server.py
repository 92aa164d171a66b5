"""The benchmarks' model server on 127.0.0.1. It prints its address, and runs until its stdin closes.

A model's name is its delay in seconds. With "-one" after it calls are served in turn, and with "-eight" any
more than eight at once get a 429.
The model "world" replies at once, as world.py's simulated task does.
GET /calls gives the number of calls served since the last GET.
"""

import asyncio
import functools
import json
import re
import sys

from aiohttp import web

_FIRST_IS_GOOD = re.compile(r"<answer_A[^>]*>\s*Good")
_SCORE = {"similarity_score": 0.9, "justification": "The same.", "drift_flag": False, "drift_reason": None}


def reply(text: str) -> str:
    if "<new_answer" in text:
        return json.dumps(_SCORE)
    if "<answer_A" not in text:
        return text
    first = bool(_FIRST_IS_GOOD.search(text))
    # One verdict in the form of each tool, so that both read the same bytes.
    return json.dumps({"reason": "It is more helpful.", "winner": "A" if first else "B", "score": int(first)})


@functools.cache
def world():
    from world import World

    return World()


def world_reply(body: dict) -> str:
    found = world().reply(body["messages"], body.get("response_format"), world().calls)
    return found if isinstance(found, str) else json.dumps(found)


async def serve() -> None:
    calls, slots = (
        0,
        {"": asyncio.Semaphore(10**6), "one": asyncio.Semaphore(1), "eight": asyncio.Semaphore(8)},
    )

    async def complete(request: web.Request) -> web.Response:
        nonlocal calls
        body = await request.json()
        delay, _, room = body["model"].partition("-")
        if room == "eight" and slots[room].locked():
            return web.json_response({"error": "Too many at once."}, status=429)
        calls += 1
        if delay == "world":
            text = world_reply(body)
        else:
            async with slots[room]:
                await asyncio.sleep(float(delay))
            text = reply("\n".join(m["content"] for m in body["messages"]))
        message = {"role": "assistant", "content": text}
        return web.json_response(
            {
                "id": "1",
                "object": "chat.completion",
                "created": 1,
                "model": body["model"],
                "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
                "usage": {"prompt_tokens": 300, "completion_tokens": 20, "total_tokens": 320},
            }
        )

    async def count(request: web.Request) -> web.Response:
        nonlocal calls
        counted, calls = calls, 0
        return web.json_response(counted)

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/v1/calls", count)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(serve())
