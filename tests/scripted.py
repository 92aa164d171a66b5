"""A scripted model server on 127.0.0.1 that speaks the chat-completions protocol.

A script is a function, sync or async, from a Call to what to send back: a text, a dict that is sent as
JSON text, or an aiohttp response for anything else.
"""

import asyncio
import inspect
import json
import re
import threading
from dataclasses import dataclass

from aiohttp import web

SENDERS = {"sdk": "openai", "litellm": "hosted_vllm"}


@dataclass
class Call:
    body: dict
    headers: dict
    request: web.Request

    @property
    def model(self):
        return self.body["model"]

    @property
    def system(self):
        return "\n".join(m["content"] for m in self.body["messages"] if m["role"] == "system")

    @property
    def user(self):
        return self.body["messages"][-1]["content"]

    def quoted(self, name):
        """The text that a judge's request quotes under this name, such as "answer_A"."""
        found = re.search(rf"<({name}_[0-9a-f]{{8}})>\n(.*?)\n</\1>", self.user, re.DOTALL)
        return found and found[2]

    @property
    def dimension(self):
        return re.search(r"this criterion\?\n(.*?): ", self.user)[1]


def completion(content, model, finish_reason="stop", usage=None, **message):
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content, **message},
    }
    usage = usage or {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    body = {
        "id": "1",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [choice],
        "usage": usage,
    }
    return web.json_response(body)


def failure(status, message="Scripted failure.", **headers):
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def prefer(call, merit):
    """The verdict of a fair judge who rates each answer by ``merit``."""
    a, b = merit(call.quoted("answer_A")), merit(call.quoted("answer_B"))
    return {"reason": f"A rates {a}, B rates {b}.", "winner": "A" if a > b else "B" if b > a else "tie"}


class Server:
    """Set ``script``; read ``calls`` and ``peak``, the most that were in progress at once."""

    base, route = "/v1", "/{base:.*}/chat/completions"

    def __init__(self, script=None):
        self.script, self.calls, self.active, self.peak = script, [], 0, 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._wait(self._start())

    def model(self, name, sender="sdk", **settings):
        """The experiment's settings for a model on this server."""
        return {"name": f"{SENDERS[sender]}/{name}", "api_base": self.url, **settings}

    def close(self):
        self._wait(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post(self.route, self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}{self.base}"

    async def _handle(self, request):
        call = Call(await request.json(), {k.lower(): v for k, v in request.headers.items()}, request)
        self.calls.append(call)
        self.active += 1
        self.peak = max(self.peak, self.active)
        try:
            reply = self.script(call)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.active -= 1
        if isinstance(reply, web.StreamResponse):
            return reply
        return completion(json.dumps(reply) if isinstance(reply, dict) else reply, call.model)
