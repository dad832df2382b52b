"""With this folder on PYTHONPATH and SIMULATED_MAC=1, every Python process is a simulated Mac."""

import os

if os.environ.get("SIMULATED_MAC"):
    import simulated_systems

    simulated_systems.become_a_mac()
