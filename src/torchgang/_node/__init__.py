"""What runs on a node: the agent, its fork servers, and a supervisor for each attempt."""
