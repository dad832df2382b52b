"""From a real Jupyter kernel."""

import psutil
import pytest
from notebooks import Kernel
from support import alive, free_port, wait_for_files, wait_until


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("nb"))
    kernel.run(
        """
        import io, os, threading, time, torch, torch.distributed as dist, torchgang as tg
        gang = tg.Gang(workers=2)

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def forward(self, x):
                return self.layer(x) * scale

        scale = 1
        Net()(torch.ones(2)).backward()
        """
    )
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_ddp_with_a_class_from_another_cell(kernel):
    output = kernel.run(
        """
        def train():
            dist.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(Net())
            model(torch.full((1, 2), float(dist.get_rank()))).backward()
            torch.save(model.module, io.BytesIO())
            print("gradient", model.module.layer.weight.grad.tolist())
            return model

        model = gang.run(train)
        scale = 0
        print(type(model) is Net, model(torch.ones(2)).abs().item())
        """
    )
    assert output.count("gradient [[0.5, 0.5]]") == 2 and "[rank 1] gradient" in output
    assert output.endswith("True 0.0\n")


def test_tracebacks_and_crashes_show_the_cells_source(kernel):
    kernel.run("def helper(batch):\n    return batch['label']\ndef crash():\n    os.kill(os.getpid(), 11)")
    catch = "try: gang.run({})\nexcept tg.JobFailed as error: print(error, repr(error.__cause__))"
    output = kernel.run(catch.format("lambda: helper({})"))
    assert "in helper\n    return batch['label']" in output and "KeyError('label')" in output
    assert "in crash\n    os.kill(os.getpid(), 11)" in kernel.run(catch.format("crash"))


def test_a_captured_lock_is_named(kernel):
    output = kernel.run(
        "class Search: pass\nsearch = Search(); search.lock = threading.Lock()\ngang.run(lambda: search)"
    )
    assert "UsageError" in output and "`search.lock` (a global variable" in output


def test_spawn(kernel):
    output = kernel.run(
        f"""
        import torchgang.compat.multiprocessing as mp

        def demo(rank, world_size):
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=world_size)
            total = torch.tensor(rank + 1)
            dist.all_reduce(total)
            print(type(Net()).__name__, total.item())

        mp.spawn(demo, args=(2,), nprocs=2)
        """
    )
    assert output.count("Net 3") == 2


def test_an_interrupt_leaves_nothing_and_the_next_cell_runs(kernel):
    request = kernel.send(
        "gang.run(lambda: (open(f'pid{tg.context().rank}', 'w').write(str(os.getpid())), time.sleep(600)))"
    )
    files = [kernel.folder / f"pid{rank}" for rank in range(2)]
    wait_for_files(*files)
    workers = [psutil.Process(int(wait_until(file.read_text))) for file in files]
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.output_of(request)
    assert not any(map(alive, workers))
    assert kernel.run("print(gang.run(lambda: 6 * 7))") == "42\n"


def test_a_running_job_updates_one_table_in_its_cell(kernel):
    waits = "[time.sleep(0.02) for _ in iter(lambda: os.path.exists('shown'), True)]"
    request = kernel.send(f"job = gang.submit(lambda: (tg.report(loss=0.25), {waits})); job.wait(); job")
    pages = []
    while not pages or pages[-1][0] != "execute_result":
        message = kernel.client.get_iopub_msg(timeout=90)
        if page := message["content"].get("data", {}).get("text/html"):
            assert message["parent_header"]["msg_id"] == request
            pages.append((message["msg_type"], page))
            if "running" in page and "0.25" in page:
                (kernel.folder / "shown").touch()
    kernel.output_of(request)
    assert {kind for kind, _ in pages[:-1]} == {"update_display_data"}
    assert all("succeeded" in page and "0.25" in page for _, page in pages[-2:])


def test_a_search_updates_one_table_in_its_cell(kernel):
    request = kernel.send("gang.tune(lambda x: x, {'x': [1, 2]}, minimize=True, sampler='grid').trials")
    pages = []
    while (message := kernel.client.get_iopub_msg(timeout=90))["content"].get(
        "execution_state"
    ) != "idle" or (message["parent_header"].get("msg_id") != request):
        if "data" in message["content"]:
            pages.append((message["msg_type"], message["content"]["data"]["text/html"]))
    assert [kind for kind, _ in pages] == [
        "display_data",
        *["update_display_data"] * (len(pages) - 2),
        "execute_result",
    ]
    assert "running" in pages[0][1] and "2 trials (2 succeeded)" in pages[-2][1] and "<table>" in pages[-1][1]
