"""A Ray cluster of its own, whose proxy loses the first server that it starts for a client."""

import lab_ray
import pytest

pytestmark = pytest.mark.cluster

DIES_ONCE = """
    import os, sys
    mark = os.path.join(os.path.dirname(__file__), "died")
    if "--mode=specific-server" in sys.orig_argv and not os.path.exists(mark):
        open(mark, "w").close()
        os._exit(1)
"""


@pytest.mark.timeout(240)
def test_the_client_connects_again(write, cli):
    folder = write("site/sitecustomize.py", DIES_ONCE).parent
    with lab_ray.cluster(PYTHONPATH=str(folder), RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S="20"):
        done = cli("--on=ray", f"-oaddress={lab_ray.CLIENT_ADDRESS}", write("train.py", "print('ran')"))
    assert (folder / "died").exists() and "ran" in done.stdout
