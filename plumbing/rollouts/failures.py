"""--max-failed: the ranks count a rollout's failed episodes together, while they are still playing it."""

import torch.distributed as dist

from plumbing.launch import user_code


class FailureLimit:
    """Every rank must make one for the rollout. The count is in the ranks' store, so no rank waits for another."""

    def __init__(self, max_share: float, episodes: int, failed_before: int = 0) -> None:
        """The share is of `episodes`, of which `failed_before` have failed in earlier rollouts."""
        assert dist.group.WORLD
        store = dist.group.WORLD.get_group_store()
        rollout_number = store.add(f"rollouts of rank {dist.get_rank()}", 1)
        self._store = dist.PrefixStore(f"failures of rollout {rollout_number}", store)
        self._max_share = max_share
        self._episodes = episodes
        self._failed_before = failed_before

    def count(self, failure: str) -> None:
        """Call this as each episode ends, with "" if it did not fail. It raises once the limit is passed."""
        if failure:
            self._store.compare_set("first", "", failure.encode(errors="replace").decode())
        failed_here = self._store.add("count", 1 if failure else 0)
        failed = self._failed_before + failed_here
        if failed_here and failed / self._episodes > self._max_share:
            raise user_code.Failure(
                f"{failed} of {self._episodes} episodes failed, the first since {self._store.get('first').decode()}. "
                f"That is over --max-failed {self._max_share:g}: mend it or, if the policy's mistakes cause it, "
                "raise that flag"
            )
