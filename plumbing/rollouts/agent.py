"""An episode that the user's agent plays through the endpoint: from its requests to sequences of tokens."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from plumbing.chat.messages import Chat, Unusable, new_turn
from plumbing.console import UserError
from plumbing.data.columns import TEMPLATE_KWARGS
from plumbing.launch import calling, user_code
from plumbing.rewards import functions
from plumbing.rollouts.endpoint import Completion, Endpoint, Refusal, Request
from plumbing.rollouts.episode import Episode, read_reward
from plumbing.rollouts.playing import Desk
from plumbing.rollouts.turns import Transcript
from plumbing.sampling import Uniforms


def _gist(chat: Chat) -> list[Any]:
    """What stays the same when a client sends messages back: it may drop reasoning, and rename calls."""
    return [(x["role"], x["content"].strip(), [call["function"] for call in x.get("tool_calls", ())]) for x in chat]


class AgentEpisode(Episode):
    """Its `transcript` has the messages of all its `sequences`, and no tokens."""

    def __init__(self, endpoint: Endpoint, max_length: int, temperature: float, *episode: Any) -> None:
        super().__init__(*episode)
        self._endpoint, self._max_length, self._temperature = endpoint, max_length, temperature
        self._idle: list[tuple[Transcript, list[Any], Any]] = []  # what may go on, with its gist so far and its tools
        self._begun = self._sampled = 0
        self._was_refused, self._refusal = False, ""
        self.sequences, self._tools = [], list[Any]()  # those of the first request

    async def _play(self, desk: Desk) -> None:
        setting, function, self._desk = self.setting, self.setting.args.code.agent, desk
        assert function
        with self._endpoint.key_for(self._answer, self._note_refusal) as key:
            given = self.row_for(function) | {"base_url": self._endpoint.base_url, "api_key": key}
            title, limit = f"the agent {setting.args.agent}", setting.args.call_limit
            subject = f"for the prompt {functions.tail(self.transcript.record['prompt'])}"
            self._agent = calling.Call(title, subject, calling.in_a_thread(function), given, self._read, limit)
            try:
                result = {"score": await setting.calls(self._agent)}
            except user_code.Fault as fault:
                ran_out = self._was_refused and self.transcript.turns
                if not ran_out or self._agent.lateness:
                    raise
                # The error is shown, since it may be a mistake in the agent's handler for the refusal.
                setting.note(f"warning: an episode ran out of tokens or turns, and then {fault}", fault.kind)
                result = {"score": None, "was_cut": True}
        self.results = {str(number): result for number, each in enumerate(setting.judges) if each.is_early}

    def _read(self, result: Any) -> float | None:
        if not self.transcript.turns:
            advice = self._refusal or "give its client the `base_url` and the `api_key`"
            raise UserError(f"had no answer from the policy: {advice}")
        return read_reward(result)

    def _note_refusal(self, refusal: Refusal) -> None:
        """The agent may hide it."""
        self._refusal = str(refusal)[:300]
        self.setting.note(f"an agent's request was refused: {self._refusal}", refusal.kind)

    def _lack_of_room(self, message: str) -> Refusal:
        self._was_refused, self.transcript.finished = True, False
        return Refusal(message, "messages", "context_length_exceeded")

    def _tokens_left(self) -> int:
        setting = self.setting
        if self._sampled >= setting.limit:
            raise self._lack_of_room(f"the episode has sampled all {setting.limit} tokens of --max-new-tokens")
        if self.transcript.turns == setting.args.max_turns:
            raise self._lack_of_room(f"the episode has had all {setting.args.max_turns} turns of --max-turns")
        return setting.limit - self._sampled

    def _continued(self, request: Request) -> Transcript | None:
        """The sequence that the request continues, with what it adds."""
        writer, gist = self.setting.writer, _gist(request.chat)
        for place, (sequence, so_far, tools) in reversed(list(enumerate(self._idle))):
            added = request.chat[len(so_far) :]
            if gist[: len(so_far)] == so_far and added and tools == request.tools:
                room = self._max_length - len(sequence.context)
                with contextlib.suppress(UserError):  # the template may yet take them in a whole chat
                    if (
                        not writer.is_far_longer(added, room)
                        and len((reply := writer.encode(sequence, added))[0]) < room
                    ):
                        sequence.add(*reply, sampled=False)
                        return self._idle.pop(place)[0]
        return None

    def _begin(self, request: Request) -> Transcript:
        options = (self.transcript.record.get(TEMPLATE_KWARGS) or {}) | {"tools": request.tools or None}
        try:
            if request.most_calls != 0:
                _ = self.setting.writer.parser
            ids = self.setting.writer.prompt_ids(request.chat, options, self._max_length)
        except (Unusable, UserError) as error:
            raise Refusal(str(error), "messages") from None
        if not ids:
            limit = f"This model's maximum context length is {self._max_length} tokens"  # as clients look for it
            raise self._lack_of_room(f"{limit}, and the messages leave no room. --max-length sets it")
        self.sequences.append(Transcript(np.array(ids, np.int32), {"prompt": request.chat, TEMPLATE_KWARGS: options}))
        return self.sequences[-1]

    def _new_uniforms(self) -> Uniforms:
        """They follow from the episode's own, and from the number of the request that begins a sequence."""
        entropy, self._begun = self.uniforms.first(0, 4).view(np.uint32).tolist(), self._begun + 1
        return Uniforms([(np.random.default_rng([*entropy, self._begun]), 0)], self._max_length)

    @contextlib.contextmanager
    def _sequence_for(self, request: Request) -> Iterator[Transcript]:
        """If the client gives up, or the episode is over, nothing more is sampled for it."""
        sequence = self._continued(request) or self._begin(request)
        self._agent.requests += 1
        try:
            yield sequence
        except BaseException:
            self._desk.release(sequence)
            raise
        finally:
            self._agent.requests, self._agent.waited = self._agent.requests - 1, 0

    async def _answer(self, request: Request) -> Completion:
        setting, writer = self.setting, self.setting.writer
        if request.temperature not in (None, self._temperature) or request.top_p not in (None, 1):
            setting.note(
                f"an agent asks for its own temperature or top_p, and gets --temperature {self._temperature:g}"
            )
        most = min(filter(None, (self._tokens_left(), request.max_tokens, setting.args.max_turn_tokens)))
        with self._sequence_for(request) as sequence:
            asked, limit = len(sequence.context), self._max_length - len(sequence.prompt)
            own = writer.stopping_at(request.stop)
            drawn = await self._desk.draw(sequence, self._new_uniforms(), limit, most, own)
            left = self._tokens_left()  # other requests may have come first
            own.add_drawn(sequence, drawn.first(left), min(most, left), self.transcript.turns)
        self._sampled += (count := len(sequence.context) - asked)
        self.is_out_of_room = self._sampled >= setting.limit
        self._record(request, sequence, message := self._message(request, sequence))
        return Completion(message, not sequence.finished, asked, count)

    def _message(self, request: Request, sequence: Transcript) -> dict[str, Any]:
        """As OpenAI's has it, with no stop string. A call that is malformed stays text."""
        writer = self.setting.writer
        if request.most_calls != 0:
            with contextlib.suppress(ValueError):
                writer.parse_last_turn(sequence, request.tools, self.transcript.turns + 1)
        elif writer.finds_reasoning:
            writer.set_reasoning_apart(sequence)
        message = dict(sequence.messages[-1])
        for stop in request.stop:  # parsing has stripped the text's end
            found = stop if stop in message["content"] or not sequence.texts[-1].endswith(stop) else stop.rstrip()
            message["content"] = message["content"].partition(found or stop)[0]
        return message | (
            {"tool_calls": message["tool_calls"][: request.most_calls]} if "tool_calls" in message else {}
        )

    def _record(self, request: Request, sequence: Transcript, message: dict[str, Any]) -> None:
        """The first request is the episode's prompt. Of a later one, only what follows its last answer is new."""
        whole, roles = self.transcript, [turn["role"] for turn in request.chat]
        start = max((place + 1 for place, role in enumerate(roles) if role == "assistant"), default=0)
        if whole.turns:
            whole.add([], [turn for turn in request.chat[start:] if turn["role"] != "system"], sampled=False)
        else:
            whole.record, self._tools = whole.record | {"prompt": request.chat}, request.tools
        whole.add([], [message], sampled=True)
        whole.texts[-1], whole.finished = sequence.texts[-1], sequence.finished
        self._was_refused = False  # the agent has found a way on
        self._idle.append((sequence, _gist([*request.chat, message]), request.tools))
        self.sequences = [each for each in self.sequences if each is not sequence] + [sequence]  # PPO pays the last

    def line(self) -> dict[str, Any]:
        sequences = sum(bool(each.measures) for each in self.sequences)
        line = super().line()
        if isinstance(line["prompt"], str):  # it asked nothing, and rewards read a chat from every episode
            line["prompt"] = [new_turn("user", line["prompt"])]
        return line | {"sequences": sequences} | ({"tools": self._tools} if self._tools else {})
