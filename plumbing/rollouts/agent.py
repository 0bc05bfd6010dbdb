"""Playing an episode for the user's agent, which asks the endpoint for turns: from its requests to sequences."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plumbing.chat.messages import Chat, Json, Message, Unusable, as_chat
from plumbing.console import UserError
from plumbing.data.columns import TEMPLATE_KWARGS, template_options
from plumbing.launch import calling, user_code
from plumbing.rewards import FunctionResult, functions
from plumbing.rollouts.endpoint import Completion, Endpoint, Refusal, Request
from plumbing.rollouts.episode import AgentRequest, Episode
from plumbing.rollouts.player import PlayContext, Player, read_reward
from plumbing.rollouts.request_queue import RequestQueue, TurnRequest
from plumbing.rollouts.transcript import Transcript
from plumbing.sampling import Uniforms


@dataclass(frozen=True)
class Server:
    """This is the endpoint of a rank's agents, with the settings that no request can change."""

    endpoint: Endpoint
    max_length: int  # the most tokens in a sequence
    temperature: float


class _Gist(NamedTuple):
    """This much of a message stays the same when a client sends it back. It may drop reasoning, and rename calls."""

    role: str
    content: str
    calls: list[Json]


def _gists(chat: Chat) -> list[_Gist]:
    gists = []
    for message in chat:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        gists.append(_Gist(message["role"], message["content"].strip(), calls))
    return gists


@dataclass(frozen=True, eq=False)
class _IdleSequence:
    """This sequence has been answered. A request continues it if it has the same tools and begins with its messages."""

    transcript: Transcript
    gists: list[_Gist]
    tools: list[dict[str, Json]]


class AgentPlayer(Player):
    """An agent may hold several conversations, each a sequence. `transcript` has the messages of all, and no tokens."""

    _queue: RequestQueue  # from `_play` on
    _agent_call: calling.Call  # from `_play` on

    def __init__(
        self, context: PlayContext, episode: Episode, prompt_ids: np.ndarray, uniforms: Uniforms, server: Server
    ) -> None:
        super().__init__(context, episode, prompt_ids, uniforms)
        self._server = server
        self._sequences = []
        self._idle_sequences: list[_IdleSequence] = []
        self._draws = 0
        self._tokens_sampled = 0
        self._was_refused_for_room = False  # since the last answer
        self._last_refusal = ""

    def filled_episode(self) -> Episode:
        episode = super().filled_episode()
        episode.prompt = as_chat(episode.prompt, "user")  # Rewards read a chat even if the agent asked nothing.
        episode.agent_requests = [
            AgentRequest(sequence.columns["prompt"], template_options(sequence.columns))
            for sequence in self._sampled_sequences()
        ]
        return episode

    # Running the agent

    async def _play(self, queue: RequestQueue) -> None:
        args = self.context.args
        agent = self._code.agent
        assert agent
        self._queue = queue
        endpoint = self._server.endpoint
        with endpoint.key_for(self._answer, self._note_refusal) as key:
            self._agent_call = calling.Call(
                title=f"the agent {args.agent}",
                subject=f"for the prompt {functions.tail(self.transcript.columns['prompt'])}",
                function=calling.in_a_thread(agent),
                arguments=self._arguments_for(agent) | {"base_url": endpoint.base_url, "api_key": key},
                read=self._read_agents_reward,
                limit=args.call_limit,
            )
            result = await self._run_agent()
        for index, reward in enumerate(self.context.rewards):
            if reward.is_per_episode:
                self.episode.function_results[index] = result

    async def _run_agent(self) -> FunctionResult:
        try:
            return FunctionResult(await self.context.calls(self._agent_call))
        except user_code.Fault as fault:
            ran_out = self._was_refused_for_room and self.transcript.turns > 0
            if not ran_out or self._agent_call.lateness:
                raise
            # The error is shown, since it may be a mistake in the agent's handler for the refusal.
            self.context.note(f"warning: an episode ran out of tokens or turns, and then {fault}", fault.kind)
            return FunctionResult(score=None, was_cut=True)

    def _read_agents_reward(self, result: object) -> float | None:
        if not self.transcript.turns:
            advice = self._last_refusal or "give its client the `base_url` and the `api_key`"
            raise UserError(f"had no answer from the policy: {advice}")
        return read_reward(result)

    # Refusing a request

    def _note_refusal(self, refusal: Refusal) -> None:
        """Tell the user of a refusal, since the agent may hide it."""
        self._last_refusal = str(refusal)[:300]
        self.context.note(f"an agent's request was refused: {self._last_refusal}", refusal.kind)

    def _refusal_for_room(self, message: str) -> Refusal:
        self._was_refused_for_room = True
        self.transcript.finished = False
        return Refusal(message, "messages", "context_length_exceeded")

    def _tokens_left(self) -> int:
        """Return how many more tokens the episode may sample. If it has no token or no turn left, refuse."""
        max_new_tokens = self.context.max_new_tokens
        max_turns = self.context.args.max_turns
        if self._tokens_sampled >= max_new_tokens:
            raise self._refusal_for_room(f"the episode has sampled all {max_new_tokens} tokens of --max-new-tokens")
        if self.transcript.turns == max_turns:
            raise self._refusal_for_room(f"the episode has had all {max_turns} turns of --max-turns")
        return max_new_tokens - self._tokens_sampled

    # Finding a request's sequence

    def _append_if_it_fits(self, sequence: Transcript, added: Chat) -> bool:
        codec = self.context.codec
        room = self._server.max_length - len(sequence.context)
        try:
            if codec.is_far_longer(added, room):
                return False
            reply = codec.encode(sequence, added)
        except UserError:  # The template may yet take these messages in a whole chat, as a new sequence.
            return False
        if len(reply.ids) >= room:
            return False
        sequence.add(reply.ids, reply.messages, sampled=False)
        return True

    def _continue_sequence(self, request: Request) -> Transcript | None:
        """Append the request's new messages to the newest sequence that it continues, if any, and return that."""
        gists = _gists(request.chat)
        for idle in reversed(self._idle_sequences):
            known = len(idle.gists)
            added = request.chat[known:]
            is_continued = gists[:known] == idle.gists and added and request.tools == idle.tools
            if is_continued and self._append_if_it_fits(idle.transcript, added):
                self._idle_sequences.remove(idle)
                return idle.transcript
        return None

    def _begin_sequence(self, request: Request) -> Transcript:
        codec = self.context.codec
        max_length = self._server.max_length
        options = (self.transcript.columns.get(TEMPLATE_KWARGS) or {}) | {"tools": request.tools or None}
        try:
            if request.most_calls != 0:
                _ = codec.parser  # This raises if the model's calls could not be read.
            ids = codec.prompt_ids(request.chat, options, max_length)
        except (Unusable, UserError) as error:
            raise Refusal(str(error), "messages") from None
        if not ids:
            limit = f"This model's maximum context length is {max_length} tokens"  # Clients look for these words.
            raise self._refusal_for_room(f"{limit}, and the messages leave no room. --max-length sets it")
        sequence = Transcript(np.array(ids, np.int32), {"prompt": request.chat, TEMPLATE_KWARGS: options})
        self._sequences.append(sequence)
        return sequence

    @contextlib.contextmanager
    def _sequence_for(self, request: Request) -> Iterator[Transcript]:
        """Within the block, the agent's clock stands still. If the client gives up, the sequence is released."""
        sequence = self._continue_sequence(request) or self._begin_sequence(request)
        self._agent_call.requests += 1
        try:
            yield sequence
        except BaseException:
            self._queue.release(sequence)
            raise
        finally:
            self._agent_call.requests -= 1
            self._agent_call.waited = 0

    # Answering a request

    def _next_uniforms(self) -> Uniforms:
        """Return random numbers for a new sequence, which follow from the episode's own and the request's number."""
        self._draws += 1
        entropy = self._uniforms.fingerprint(0).view(np.uint32).tolist()
        return Uniforms([(np.random.default_rng([*entropy, self._draws]), 0)], self._server.max_length)

    async def _answer(self, request: Request) -> Completion:
        temperature = self._server.temperature
        if request.temperature not in (None, temperature) or request.top_p not in (None, 1):
            self.context.note(f"an agent asks for its own temperature or top_p, and gets --temperature {temperature:g}")
        limits = (self._tokens_left(), request.max_tokens, self.context.args.max_turn_tokens)
        max_tokens = min(limit for limit in limits if limit)
        with self._sequence_for(request) as sequence:
            prompt_tokens = len(sequence.context)
            room = self._server.max_length - len(sequence.prompt_ids)
            codec = self.context.codec.with_stop_strings(request.stop)
            drawn = await self._queue.draw(TurnRequest(sequence, self._next_uniforms(), room, max_tokens, codec))
            tokens_left = self._tokens_left()  # Other requests may have been answered meanwhile.
            codec.add_drawn(sequence, drawn.first(tokens_left), min(max_tokens, tokens_left), self.transcript.turns)
        completion_tokens = len(sequence.context) - prompt_tokens
        self._tokens_sampled += completion_tokens
        self.episode.is_out_of_room = self._tokens_sampled >= self.context.max_new_tokens
        message = self._last_turn_as_message(request, sequence)
        self._record_exchange(request, sequence, message)
        return Completion(message, not sequence.finished, prompt_tokens, completion_tokens)

    def _last_turn_as_message(self, request: Request, sequence: Transcript) -> Message:
        """Return the turn as OpenAI's API would, with no stop string in it. A malformed call stays text."""
        codec = self.context.codec
        if request.most_calls != 0:
            with contextlib.suppress(ValueError):
                codec.parse_last_turn(sequence, request.tools, self.transcript.turns + 1)
        elif codec.finds_reasoning:
            codec.set_reasoning_apart(sequence)
        message = dict(sequence.messages[-1])
        for stop in request.stop:
            if stop not in message["content"] and sequence.texts[-1].endswith(stop):
                stop = stop.rstrip() or stop  # Parsing has stripped the white space from the text's end.
            message["content"] = message["content"].partition(stop)[0]
        if "tool_calls" in message:
            message["tool_calls"] = message["tool_calls"][: request.most_calls]
        return message

    def _record_exchange(self, request: Request, sequence: Transcript, message: Message) -> None:
        """The first request is the episode's prompt. Of a later one, only what follows its last answer is new."""
        transcript = self.transcript
        if transcript.turns:
            answers = [index for index, earlier in enumerate(request.chat) if earlier["role"] == "assistant"]
            new_messages = request.chat[max(answers, default=-1) + 1 :]
            transcript.add([], [new for new in new_messages if new["role"] != "system"], sampled=False)
        else:
            transcript.columns = transcript.columns | {"prompt": request.chat}
            self.episode.agent_tools = request.tools or None
        transcript.add([], [message], sampled=True)
        transcript.texts[-1] = sequence.texts[-1]
        transcript.finished = sequence.finished
        self._was_refused_for_room = False
        self._idle_sequences.append(_IdleSequence(sequence, _gists([*request.chat, message]), request.tools))
        # The newest sequence goes last, so that the episode's last token is the last that it sampled.
        self._sequences.remove(sequence)
        self._sequences.append(sequence)
