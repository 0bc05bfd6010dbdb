"""A process's start and end.

`ranks` joins the other processes, `ending` leaves them, and `user_code` runs the user's functions. `old_defaults`
reads the command line of a run that an earlier release began.
"""

from plumbing.launch.ending import clean_exit, script
from plumbing.launch.old_defaults import parse
from plumbing.launch.ranks import device, gather, on_every_rank, on_rank_zero, start, together
