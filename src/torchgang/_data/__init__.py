"""Shards: tables that are split among the workers. Only this package needs pyarrow.

Importing it makes torch, Accelerate, Transformers and Lightning take shards, once each is imported itself.
"""

from torchgang._data.patches import hugging_face, lightning, loaders

loaders.install()
hugging_face.install()
lightning.install()
