"""Who this process is, to a debugger. `hooks.install` sets it."""

fd = -1  # to the supervisor
job, attempt, rank = "", 0, 0
root = ""  # the folder that stands for the caller's "/"
pid = 0  # of the rank's own process. It stays 0 in a spawned child
