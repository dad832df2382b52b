"""Messages, frames and links between processes."""
