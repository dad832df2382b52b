"""The agent, which is a node's link to the controller."""
