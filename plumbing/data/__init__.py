"""Files to examples: `formats` gives rows, `layouts` and `columns` their content, and `sources` their tokens."""

from plumbing.data.dataset import Dataset, longer_wins
from plumbing.data.loading import Additions, DataArgs, load
from plumbing.data.order import Order, in_turn
