"""A real Jupyter kernel."""

import os
import re
import sys
import textwrap

from jupyter_client.manager import KernelManager


class Kernel:
    def __init__(self, folder, prefix=(), env=None):
        """`prefix` is a command that runs the rest of its arguments."""
        self.folder = folder
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.kernel_spec.argv[:1] = [*map(str, prefix), sys.executable]
        arguments, env = ["--HistoryManager.enabled=False"], {**os.environ, **(env or {})}
        self.manager.start_kernel(cwd=str(folder), extra_arguments=arguments, env=env)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def send(self, cell):
        return self.client.execute(textwrap.dedent(cell), stop_on_error=False)

    def output_of(self, request):
        """All that lands in that cell. Its rich outputs are left in `displays`."""
        text, self.displays = "", []
        while True:
            message = self.client.get_iopub_msg(timeout=90)
            content = message["content"]
            if message["parent_header"].get("msg_id") == request:
                if content.get("execution_state") == "idle":
                    return re.sub(r"\x1b\[[\d;]*m", "", text)
                text += content.get("text", "") + "\n".join(content.get("traceback", []))
                if message["msg_type"] == "display_data":
                    self.displays.append(content["data"])

    def run(self, cell):
        return self.output_of(self.send(cell))
