"""Whole jobs on the real control loop, in memory: `simulation.py [POOLS [FIRST_SEED]]`."""

import sys
import time
from collections import Counter
from pathlib import Path

sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in ("tests", "tests/runtime")]
from in_memory import NeverEnds
from simulated_jobs import simulate


def main(pools: int = 10_000, first: int = 0) -> int:
    endings, wrong, start = Counter[str](), 0, time.process_time()
    for seed in range(first, first + pools):
        try:
            endings.update(simulate(seed))
        except (AssertionError, NeverEnds) as error:
            wrong += 1
            print(f"seed {seed}: {error!r:.300}", flush=True)
    kinds = ", ".join(f"{kind} {count:,}" for kind, count in endings.most_common())
    print(
        f"{pools:,} pools in {time.process_time() - start:.0f} s of CPU, {wrong} wrong. Their jobs: {kinds}"
    )
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
