"""Finding what the caller has set up around a function, so that a worker can have it too.

A worker cannot run the caller's script: that would train, download or launch again. So data travels as
pickles, and the source tells what else to repeat. `_worker/targets/restore.py` is the other half.
"""
