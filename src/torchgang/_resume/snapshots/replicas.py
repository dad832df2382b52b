"""The state that DDP keeps alike on all ranks, of which each rank of a node needs to copy only a share."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torchgang._resume.peers import to_bytes
from torchgang._resume.snapshots.packing import Packer, Replicas
from torchgang._worker.patches import pytorch

_SAMPLED = 256  # elements


class ReplicatedState:
    def __init__(self, parameters: Sequence[Any], optimizers: Sequence[Any]) -> None:
        """The user may have given the model that DDP wraps, so wrappers are found by their parameters."""
        given = set(map(id, parameters))
        self.models = [ddp for ddp in pytorch.ddp_models() if given & set(map(id, ddp.parameters()))]
        self.trusted = True  # until ranks are seen to differ
        self._optimizers = optimizers
        synced = {id(each) for ddp in self.models for each in _synced_parameters(ddp)}
        self._parameters = [each for each in parameters if id(each) in synced]
        # No gradient keeps these alike, so they are compared whole.
        modules = (module for ddp in self.models for module in ddp.modules())
        renormed = {
            id(module.weight)
            for module in modules
            if getattr(module, "max_norm", None) and hasattr(module, "weight")
        }
        self._unsure = [each for each in self._parameters if not each.requires_grad or id(each) in renormed]
        self._divided: tuple[Replicas, Packer] | None = None  # it holds until a tensor is replaced

    @property
    def is_on_gloo(self) -> bool:
        return any(
            f"{ddp.device_type}:gloo" in dist.get_backend_config(ddp.process_group) for ddp in self.models
        )

    def sample(self) -> int:
        """Differs between ranks whose models have drifted apart, as when the loop goes around DDP."""
        if not self.trusted:
            return 0
        trained = [each for each in self._parameters if each.requires_grad]
        values = [each.detach().flatten()[:_SAMPLED] for each in trained[:1] + trained[-1:]]
        values += [_bit_sum(each) for each in self._unsure]
        return zlib.crc32(b"".join(to_bytes(each.cpu().contiguous().view(torch.uint8)) for each in values))

    def divide(self, stripe: int, stripes: int) -> tuple[Replicas, Packer]:
        """All of it, and the share of the rank that is number `stripe` on its node."""
        tensors = self._tensors() if self.trusted else []
        if self._divided is None or not self._divided[0].are(tensors):
            packer, numbers = Packer(), _share(tensors, stripe, stripes)
            for number in numbers:
                packer.add_tensor(tensors[number])
            packer.add("numbers", numbers)
            self._divided = Replicas(tensors), packer
        return self._divided

    def _tensors(self) -> list[torch.Tensor]:
        tensors = list(self._parameters)
        for optimizer in self._optimizers:
            # Another class may keep a rank's share, or draw random numbers.
            if type(optimizer).__module__.startswith("torch.optim."):
                for parameter in self._parameters:
                    values = optimizer.state.get(parameter, {}).values()
                    tensors += [each for each in values if type(each) is torch.Tensor and not each.is_sparse]
        return [tensor for tensor in tensors if tensor.numel()]


def _synced_parameters(ddp: Any) -> list[Any]:
    """A communication hook may let ranks differ on purpose."""
    if getattr(ddp, "_comm_hooks", None) or ddp.process_group.size() != dist.get_world_size():
        return []
    return [
        parameter
        for name, parameter in ddp.module.named_parameters()
        if type(parameter) is torch.nn.Parameter and name not in ddp.parameters_to_ignore
    ]


def _bit_sum(tensor: torch.Tensor) -> torch.Tensor:
    whole = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size(), torch.uint8)
    return tensor.detach().flatten().view(whole).sum(0, keepdim=True, dtype=whole)


def _share(tensors: Sequence[torch.Tensor], stripe: int, stripes: int) -> list[int]:
    """The largest first, each to the stripe that has least."""
    sizes = [tensor.nbytes for tensor in tensors]
    totals, own = [0] * stripes, []
    for number in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        least = totals.index(min(totals))
        totals[least] += sizes[number]
        if least == stripe:
            own.append(number)
    return own
