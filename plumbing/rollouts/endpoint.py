"""OpenAI's Chat Completions API on loopback, for the agents of one rollout. It knows the protocol and no tokens."""

import contextlib
import hashlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from plumbing.chat import messages
from plumbing.console import UserError
from plumbing.rollouts import tool_calls

_MODEL, _MAX_BODY = "policy", 32 * 2**20  # bytes
_READ = (
    "messages tools stop max_tokens max_completion_tokens stream stream_options temperature top_p parallel_tool_calls"
)
_IGNORED = "model user seed metadata store service_tier prompt_cache_key prompt_cache_retention safety_identifier"
_ONLY: dict[str, tuple] = {"tool_choice": ("auto", "none"), "n": (1,), "response_format": ({"type": "text"},)}
_ONLY |= {"frequency_penalty": (0,), "presence_penalty": (0,), "logprobs": (False,), "logit_bias": ({},)}
_ONLY |= {"modalities": (["text"],), "top_logprobs": (0,)}
_SHALLOW = f"nested at most {tool_calls.MAX_DEPTH} levels deep"


class Refusal(Exception):
    """What the client gets as an error."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status, self.kind = status, f"refusal {status} {code or param}"
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


@dataclass(frozen=True)
class Request:
    chat: messages.Chat
    tools: list[dict[str, Any]]
    most_calls: int | None  # in the answer
    stop: tuple[str, ...]
    max_tokens: int | None
    temperature: Any
    top_p: Any


@dataclass(frozen=True)
class Completion:
    message: dict[str, Any]  # as a chat template takes it
    is_cut: bool
    prompt_tokens: int
    completion_tokens: int


Answer = Callable[[Request], Awaitable[Completion]]


@dataclass
class _Session:
    """One episode's dealings with its client. A request is known by the hash of its body."""

    answer: Answer
    on_refusal: Callable[[Refusal], None]
    last_answers: dict[bytes, Completion] = field(default_factory=dict)
    undelivered: set[bytes] = field(default_factory=set)  # the client had hung up by the time of the answer

    async def answer_once(self, http_request: web.Request, request: Request) -> Completion:
        """A client that never got its answer asks again. It gets the same one, so that the turn is trained once."""
        digest = hashlib.sha256(await http_request.read()).digest()
        says_so = http_request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # as OpenAI's clients do
        is_repeat = says_so or digest in self.undelivered
        self.undelivered.discard(digest)
        if not (is_repeat and digest in self.last_answers):
            self.last_answers.pop(digest, None)  # If this attempt is given up, its repeat must not get an older answer.
            self.last_answers[digest] = await self.answer(request)
        if http_request.transport is None or http_request.transport.is_closing():
            self.undelivered.add(digest)
        return self.last_answers[digest]


def _require(holds: Any, param: str, wanted: str) -> None:
    if not holds:
        raise Refusal(f"{param} must be {wanted}", param)


def _read(body: Any) -> Request:
    _require(isinstance(body, dict), "the body", "a JSON object")
    body = {name: value for name, value in body.items() if value is not None}
    for name, value in body.items():
        _require(not tool_calls.is_too_deep(value), name, _SHALLOW)
    for name in sorted(body.keys() - {*_READ.split(), *_IGNORED.split()}):
        if body[name] not in _ONLY.get(name, ()):
            message = f"this {name} cannot be honoured, since training needs the policy's own samples: leave it out"
            raise Refusal(message, name, "unsupported_parameter")
    tools, stop, most = (
        body.get("tools", []),
        body.get("stop", []),
        body.get("max_completion_tokens", body.get("max_tokens")),
    )
    stop = [stop] if isinstance(stop, str) else stop
    _require(isinstance(stop, list) and len(stop) <= 4, "stop", "a string, or up to four")
    _require(
        all(isinstance(each, str) and 0 < len(each) <= 1000 for each in stop), "stop", "text of 1 to 1,000 characters"
    )
    _require(most is None or (type(most) is int and most > 0), "max_tokens", "a whole number above 0")
    _require(isinstance(body.get("stream_options", {}), dict), "stream_options", "an object")
    functions = (
        [tool.get("function") if isinstance(tool, dict) else None for tool in tools] if type(tools) is list else [None]
    )
    _require(all(isinstance(x, dict) and isinstance(x.get("name"), str) for x in functions), "tools", "named functions")
    _require(isinstance(body.get("messages"), list) and body["messages"], "messages", "a list that is not empty")
    try:
        chat = messages.chat(body["messages"], "messages")
    except (UserError, messages.Unusable) as error:
        raise Refusal(str(error).replace("; see --map", ""), "messages") from None
    except RecursionError:  # A call's arguments are JSON within a string, which only reading the chat parses.
        raise Refusal(f"messages must be {_SHALLOW}", "messages") from None
    _require(not tool_calls.is_too_deep(chat), "messages", _SHALLOW)
    calls = (
        0 if body.get("tool_choice") == "none" or not tools else 1 if body.get("parallel_tool_calls") is False else None
    )
    return Request(chat, tools, calls, tuple(stop), most, body.get("temperature"), body.get("top_p"))


def _bodies(done: Completion, is_streamed: bool, streams_usage: bool) -> Iterator[dict[str, Any]]:
    """The answer, or its chunks."""
    message, calls = dict(done.message), []
    for number, call in enumerate(message.pop("tool_calls", ())):
        function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
        calls.append(
            {"id": call["id"], "type": "function", "function": function} | ({"index": number} if is_streamed else {})
        )
    message |= {"content": message["content"] or None, "tool_calls": calls} if calls else {}
    reason = "length" if done.is_cut else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": done.prompt_tokens, "completion_tokens": done.completion_tokens}
    usage["total_tokens"] = sum(usage.values())
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": _MODEL}
    head["object"], choice = "chat.completion" + ".chunk" * is_streamed, {"index": 0, "logprobs": None}
    if not is_streamed:
        yield head | {"choices": [choice | {"message": message, "finish_reason": reason}], "usage": usage}
        return
    yield head | {"choices": [choice | {"delta": message, "finish_reason": None}]}
    yield head | {"choices": [choice | {"delta": {}, "finish_reason": reason}]}
    if streams_usage:
        yield head | {"choices": [], "usage": usage}


class Endpoint:
    def __init__(self) -> None:
        self._episodes: dict[str, _Session] = {}  # by their keys
        self.base_url = ""

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=_MAX_BODY)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
            self.base_url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            yield
        finally:
            await runner.cleanup()

    @contextlib.contextmanager
    def key_for(self, answer: Answer, on_refusal: Callable[[Refusal], None]) -> Iterator[str]:
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[key] = _Session(answer, on_refusal)
        try:
            yield key
        finally:
            del self._episodes[key]

    def _episode(self, request: web.Request) -> _Session:
        if found := self._episodes.get(request.headers.get("Authorization", "").removeprefix("Bearer ")):
            return found
        raise Refusal("the API key is not that of an open episode", code="invalid_api_key", status=401)

    async def _handle(self, request: web.Request) -> web.Response:
        on_refusal: Callable[[Refusal], Any] = id
        try:
            on_refusal = self._episode(request).on_refusal
            response = await self._respond(request)
        except Refusal as refusal:
            on_refusal(refusal)
            response = web.json_response(refusal.body, status=refusal.status)
        response.force_close()  # An agent that never closes its client would leave a connection open for each episode.
        return response

    async def _respond(self, request: web.Request) -> web.Response:
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": _MODEL, "object": "model", "created": 0, "owned_by": "plain-rlhf"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            raise Refusal(
                "only POST /v1/chat/completions and GET /v1/models are served", code="unknown_url", status=404
            )
        try:
            body = json.loads(await request.read())
            json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # it will be tokenised, and stored
        except web.HTTPRequestEntityTooLarge:
            raise Refusal(f"the body is over {_MAX_BODY:,} bytes", code="request_too_large", status=413) from None
        except (ValueError, RecursionError) as error:
            raise Refusal(f"the body is not valid JSON: {error}") from None
        session = self._episode(request)  # it may have ended meanwhile
        done = await session.answer_once(request, _read(body))
        options = body.get("stream_options") or {}
        bodies = list(_bodies(done, bool(body.get("stream")), bool(options.get("include_usage"))))
        if not body.get("stream"):
            return web.json_response(bodies[0])
        events = "".join(f"data: {each}\n\n" for each in [*map(json.dumps, bodies), "[DONE]"])
        return web.Response(text=events, content_type="text/event-stream")
