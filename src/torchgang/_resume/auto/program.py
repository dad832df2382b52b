"""What `auto_resume` knows of this worker's program as a whole."""

folder = ""  # for checkpoints on their way
has_trained = False
training = False  # a trainer is being looked after now
has_resumed = False  # and goes on from a checkpoint of ours
next_series = 0  # each training of the program has one of its own
last_finished = ""  # names the end of the training before, on which the next one may build
