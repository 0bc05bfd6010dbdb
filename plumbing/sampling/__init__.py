"""From prompts to sampled tokens, by one of three engines. It knows nothing of text, rewards or episodes.

After `check_engine`, `open_engine` gives an `Engine`, which is the protocol that all three implement.
"""

from plumbing.sampling.engine import Engine, HasEnded, SampledTurn, SamplingConfig, UniformSource, Workload
from plumbing.sampling.opening import EngineConfig, check_engine, open_engine
from plumbing.sampling.uniforms import Uniforms
