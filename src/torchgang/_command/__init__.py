"""What the command lines share: flags, signals, exit codes, and running a script as torchrun does."""
