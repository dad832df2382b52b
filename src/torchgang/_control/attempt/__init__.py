"""One attempt of a job: its nodes, its ranks, and how it starts and ends."""
