"""What runs on a node: the agent, its templates, and a supervisor for each attempt."""
