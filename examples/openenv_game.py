"""An OpenEnv environment in Gym's shape, and a small game to serve (pip install openenv).

    python -m examples.openenv_game --port 8000 &
    OPENENV_URL=http://127.0.0.1:8000 python grpo.py --environment examples/openenv_game.py:Remote ...

For another server, give `Remote` the names of its action's and its observation's fields.
"""

import os
import re
from typing import Any

import tyro
import uvicorn
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Remote:
    """Each episode has a session of its own, so the server must allow --max-environments of them for each rank."""

    def __init__(self) -> None:
        self._client = GenericEnvClient(base_url=os.environ["OPENENV_URL"])

    async def reset(self, seed: int) -> str:
        return (await self._client.reset(seed=seed)).observation["text"]

    async def step(self, text: str) -> tuple[str, float, bool, bool, dict]:
        result = await self._client.step({"text": text})
        return result.observation["text"], result.reward, result.done, False, {}

    async def close(self) -> None:
        await self._client.close()


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class GuessTheDigit(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed: int = 0, **_: Any) -> Hint:
        self._digit = seed % 10
        self._tries = 4
        return Hint(text="Guess my digit, in four tries.")

    def step(self, action: Guess, **_: Any) -> Hint:
        guess = int(re.findall(r"[0-9]", action.text + "0")[0])
        self._tries = self._tries - 1
        hint = "Higher." if guess < self._digit else "Lower."
        is_right = guess == self._digit
        return Hint(text=hint, reward=float(is_right), done=is_right or not self._tries)


def serve(port: int = 8000, sessions: int = 512) -> None:
    app = create_fastapi_app(GuessTheDigit, Guess, Hint, max_concurrent_envs=sessions)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    tyro.cli(serve)
