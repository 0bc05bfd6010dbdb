"""A process's start and end: `ranks` joins the others, `ending` leaves them, and `user_code` runs the user's."""

from plumbing.flags import parse
from plumbing.launch.ending import clean_exit, script
from plumbing.launch.ranks import device, gather, on_every_rank, on_rank_zero, start, together
