"""Where the fields of a tape and of the team lie, in int64 words. Python and the executor share these."""

# A row of the tape: this header, then the kernel's arguments.
KERNEL = 0
NEXT = 1  # The address of the row that follows, or 0 after the last.
ON_SIGNAL = 2  # The address of the row to jump to if the kernel signals, or 0 to fail.
UNITS = 3
SHARES = 4  # Into how many parts the units are split; each may go to another thread.
SCRATCH = 5
SCRATCH_BYTES = 6  # For each share.
NANOSECONDS = 7  # The time spent so far, when profiling.
STEPS_LEFT = 8  # Written to a row that fails: how many steps were to follow.
HEADER = 9

# The team's state. Words that different threads write are two cache lines apart.
SPACING = 16
YIELD = 0  # The addresses of C functions: sched_yield, usleep and clock_gettime.
SLEEP = 1
CLOCK = 2
WORKERS = 3
LEAVE = 4  # Set when the process ends.
IN_USE = SPACING
MAILBOXES = 2 * SPACING  # Then one for each worker, holding one of these or the address of a row to take a share of:
EMPTY = 0
TAKEN = 1
