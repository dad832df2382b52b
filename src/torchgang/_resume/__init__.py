"""`tg.steps`: a training loop that goes on where it was."""
