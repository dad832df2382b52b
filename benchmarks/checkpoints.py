"""Times checkpoints beside their peers in one run: `checkpoints.py [--folder DIR] [--repeats N] [MB ...]`.

The default sizes are 50, 500 and 5000 MB. Each needs three times its size in memory, and four on disk.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import threading
import time

import psutil

import torchgang as tg

TENSORS = 50
TARGETS = {"stall": 2.0, "waited save": 1.3, "load": 1.5}
PEERS = {"stall": "a memory copy", "waited save": "torch.save + fsync", "load": "torch.load"}


def seconds(work):
    began = time.perf_counter()
    kept = work()
    return time.perf_counter() - began, kept


def state_of(megabytes):
    import torch

    return {f"layer {number}": torch.rand(megabytes * 10**6 // 4 // TENSORS) for number in range(TENSORS)}


def time_all(megabytes, repeats, folder):
    """Each of ours takes turns with its peer, so that both meet the same machine."""
    import torch

    torch.set_num_threads(1)
    state, plain = state_of(megabytes), os.path.join(folder, "plain.pt")
    twin = {name: tensor.clone() for name, tensor in state.items()}
    times = {name: ([], []) for name in TARGETS}

    def settle():
        tg.load_checkpoint(name="none")  # it is answered once the old checkpoint has been deleted
        os.sync()

    def save_plainly():
        with open(plain, "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    def compare(name, ours, peer):
        settle()
        times[name][1].append(seconds(peer)[0])
        took, kept = seconds(ours)
        times[name][0].append(took)
        return kept

    def copy():
        for name, tensor in state.items():
            twin[name].copy_(tensor)

    for _ in range(repeats + 1):
        assert compare("stall", lambda: tg.save_checkpoint(state, wait=False), copy).result()
    twin.clear()
    for _ in range(repeats):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(plain)
        assert compare("waited save", lambda: tg.save_checkpoint(state), save_plainly)
    for _ in range(repeats):
        assert compare("load", tg.load_checkpoint, lambda: torch.load(plain)).keys() == state.keys()
    return times


def weigh(megabytes):
    """How far the peaks of the worker and its supervisor rise through two saves."""
    state = state_of(megabytes)
    with peaks(os.getpid(), os.getppid()) as rises:
        assert all(tg.save_checkpoint(state, wait=False).result() for _ in range(2))
    return rises


@contextlib.contextmanager
def peaks(*pids):
    processes, over = [psutil.Process(pid) for pid in pids], threading.Event()
    before, rises = [process.memory_info().rss for process in processes], [0] * len(pids)

    def watch():
        while not over.wait(0.005):
            for index, process in enumerate(processes):
                rises[index] = max(rises[index], process.memory_info().rss - before[index])

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield rises
    finally:
        over.set()
        watcher.join()


def show(name, ours, peer, kind):
    verdict = f"(at most {TARGETS[kind]:g})" if name == kind else ""
    print(f"  {name:12} {ours:7.3f} s  {PEERS[kind]:19} {peer:7.3f} s  {ours / peer:5.2f} x {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[50, 500, 5000], metavar="MB")
    parser.add_argument("--folder", help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=5)
    flags = parser.parse_args()
    for size in flags.sizes:
        with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
            gang = tg.Gang(1, checkpoint_dir=f"{folder}/saved", keep_checkpoints=1)
            times = gang.run(time_all, size, flags.repeats, folder)
            with peaks(os.getpid()) as caller:
                rises = gang.options(checkpoint_dir=f"{folder}/weighed").run(weigh, size)
        print(f"{size} MB, the median of {flags.repeats}")
        show("first stall", times["stall"][0].pop(0), statistics.median(times["stall"][1]), "stall")
        for name, both in times.items():
            show(name, *map(statistics.median, both), name)
        worker, supervisor, ours = (round(rise / 1e6) for rise in (*rises, *caller))
        print(
            f"  peak memory: worker +{worker} MB (the buffer), supervisor +{supervisor} MB, caller +{ours} MB"
        )


if __name__ == "__main__":
    main()
