"""The operating system: an event loop, processes, devices, the network, files and locks."""
