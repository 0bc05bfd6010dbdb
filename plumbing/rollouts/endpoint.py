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

_MODEL = "policy"
_MAX_BODY = 32 * 2**20  # bytes
# A request's parameters are of three kinds: those that we read, those that we ignore, and those with fixed values.
_READ = (
    "messages tools stop max_tokens max_completion_tokens stream stream_options temperature top_p parallel_tool_calls"
)
_IGNORED = "model user seed metadata store service_tier prompt_cache_key prompt_cache_retention safety_identifier"
_ALLOWED_VALUES: dict[str, tuple] = {
    "tool_choice": ("auto", "none"),
    "n": (1,),
    "response_format": ({"type": "text"},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "top_logprobs": (0,),
}
_SHALLOW = f"nested at most {tool_calls.MAX_DEPTH} levels deep"


class Refusal(Exception):
    """A request cannot be answered. The client gets this as an error in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.kind = f"refusal {status} {code or param}"
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


@dataclass(frozen=True)
class Request:
    """This is a client's request for a chat completion, once it has been checked."""

    chat: messages.Chat
    tools: list[dict[str, Any]]
    most_calls: int | None  # how many tool calls the answer may hold. None is any number.
    stop: tuple[str, ...]
    max_tokens: int | None
    temperature: object  # as the client sent it, unchecked
    top_p: object


@dataclass(frozen=True)
class Completion:
    message: dict[str, Any]  # as a chat template takes it
    is_cut: bool
    prompt_tokens: int
    completion_tokens: int


Answer = Callable[[Request], Awaitable[Completion]]


@dataclass
class _Session:
    """This answers one episode's client, and remembers each answer by the hash of the request's body."""

    answer: Answer
    on_refusal: Callable[[Refusal], None]
    last_answers: dict[bytes, Completion] = field(default_factory=dict)
    undelivered: set[bytes] = field(default_factory=set)  # the client had hung up by the time of the answer

    async def answer_once(self, http_request: web.Request, request: Request) -> Completion:
        """A client that never got its answer asks again. It gets the same one, so that the turn is trained once."""
        digest = hashlib.sha256(await http_request.read()).digest()
        is_marked_as_retry = http_request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # by OpenAI's clients
        is_repeat = is_marked_as_retry or digest in self.undelivered
        self.undelivered.discard(digest)
        if not (is_repeat and digest in self.last_answers):
            self.last_answers.pop(digest, None)  # If this attempt is given up, its repeat must not get an older answer.
            self.last_answers[digest] = await self.answer(request)
        if http_request.transport is None or http_request.transport.is_closing():
            self.undelivered.add(digest)
        return self.last_answers[digest]


def _require(holds: object, param: str, wanted: str) -> None:
    if not holds:
        raise Refusal(f"{param} must be {wanted}", param)


def _read(body: object) -> Request:
    """Check a request's JSON body, and raise a `Refusal` that names the first parameter that is wrong."""
    if not isinstance(body, dict):
        raise Refusal("the body must be a JSON object", "the body")
    body = {name: value for name, value in body.items() if value is not None}
    for name, value in body.items():
        _require(not tool_calls.is_too_deep(value), name, _SHALLOW)
    for name in sorted(body.keys() - {*_READ.split(), *_IGNORED.split()}):
        if body[name] not in _ALLOWED_VALUES.get(name, ()):
            message = f"this {name} cannot be honoured, since training needs the policy's own samples: leave it out"
            raise Refusal(message, name, "unsupported_parameter")
    stop = _read_stop(body.get("stop", []))
    max_tokens = body.get("max_completion_tokens", body.get("max_tokens"))
    if max_tokens is not None:
        _require(type(max_tokens) is int and max_tokens > 0, "max_tokens", "a whole number above 0")
    _require(isinstance(body.get("stream_options", {}), dict), "stream_options", "an object")
    tools = body.get("tools", [])
    _require(isinstance(tools, list) and all(map(_is_named_function, tools)), "tools", "named functions")
    chat = _read_chat(body.get("messages"))
    most_calls = None
    if body.get("tool_choice") == "none" or not tools:
        most_calls = 0
    elif body.get("parallel_tool_calls") is False:
        most_calls = 1
    return Request(chat, tools, most_calls, stop, max_tokens, body.get("temperature"), body.get("top_p"))


def _read_stop(stop: str | list[str]) -> tuple[str, ...]:
    if isinstance(stop, str):
        stop = [stop]
    _require(isinstance(stop, list) and len(stop) <= 4, "stop", "a string, or up to four")
    for text in stop:
        _require(isinstance(text, str) and 0 < len(text) <= 1000, "stop", "text of 1 to 1,000 characters")
    return tuple(stop)


def _is_named_function(tool: object) -> bool:
    if not isinstance(tool, dict):
        return False
    function = tool.get("function")
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _read_chat(sent: object) -> messages.Chat:
    _require(isinstance(sent, list) and sent, "messages", "a list that is not empty")
    try:
        chat = messages.chat(sent, "messages")
    except (UserError, messages.Unusable) as error:
        raise Refusal(str(error).replace("; see --map", ""), "messages") from None
    except RecursionError:  # A call's arguments are JSON within a string, which only reading the chat parses.
        raise Refusal(f"messages must be {_SHALLOW}", "messages") from None
    _require(not tool_calls.is_too_deep(chat), "messages", _SHALLOW)
    return chat


def _openai_message(completion: Completion, is_streamed: bool) -> dict[str, Any]:
    """Return the completion's message in OpenAI's form, in which a tool call's arguments are a string of JSON."""
    message = dict(completion.message)
    calls = []
    for index, call in enumerate(message.pop("tool_calls", ())):
        function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
        openai_call = {"id": call["id"], "type": "function", "function": function}
        if is_streamed:
            openai_call["index"] = index
        calls.append(openai_call)
    if calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = calls
    return message


def _bodies(completion: Completion, is_streamed: bool, streams_usage: bool) -> Iterator[dict[str, Any]]:
    """Yield the response's one JSON body or, if it is streamed, each of its chunks."""
    message = _openai_message(completion, is_streamed)
    if completion.is_cut:
        reason = "length"
    elif "tool_calls" in message:
        reason = "tool_calls"
    else:
        reason = "stop"
    usage = {
        "prompt_tokens": completion.prompt_tokens,
        "completion_tokens": completion.completion_tokens,
        "total_tokens": completion.prompt_tokens + completion.completion_tokens,
    }
    head = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "created": int(time.time()),
        "model": _MODEL,
        "object": "chat.completion.chunk" if is_streamed else "chat.completion",
    }
    choice = {"index": 0, "logprobs": None}
    if not is_streamed:
        yield head | {"choices": [choice | {"message": message, "finish_reason": reason}], "usage": usage}
        return
    yield head | {"choices": [choice | {"delta": message, "finish_reason": None}]}
    yield head | {"choices": [choice | {"delta": {}, "finish_reason": reason}]}
    if streams_usage:
        yield head | {"choices": [], "usage": usage}


class Endpoint:
    """This HTTP server gives each episode an API key, and passes each request to the episode whose key it bears."""

    def __init__(self) -> None:
        self._episodes: dict[str, _Session] = {}  # by their keys
        self.base_url = ""

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Serve on a free port of loopback, which `base_url` names, until the block ends."""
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
        """Yield a new API key, whose requests go to `answer` until the block ends."""
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[key] = _Session(answer, on_refusal)
        try:
            yield key
        finally:
            del self._episodes[key]

    def _episode(self, request: web.Request) -> _Session:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if session := self._episodes.get(key):
            return session
        raise Refusal("the API key is not that of an open episode", code="invalid_api_key", status=401)

    async def _handle(self, request: web.Request) -> web.Response:
        session = None
        try:
            session = self._episode(request)
            response = await self._respond(request)
        except Refusal as refusal:
            if session is not None:
                session.on_refusal(refusal)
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
        completion = await session.answer_once(request, _read(body))
        is_streamed = bool(body.get("stream"))
        options = body.get("stream_options") or {}
        bodies = list(_bodies(completion, is_streamed, streams_usage=bool(options.get("include_usage"))))
        if not is_streamed:
            return web.json_response(bodies[0])
        events = "".join(f"data: {each}\n\n" for each in [*map(json.dumps, bodies), "[DONE]"])
        return web.Response(text=events, content_type="text/event-stream")
