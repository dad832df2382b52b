"""Resources by name, with the sizes that TorchX gives them."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator, Mapping

from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError
from torchgang._torchx.specs import NULL_RESOURCE, GiB, Resource

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_EFA, _NEURON = "vpc.amazonaws.com/efa", "aws.amazon.com/neurondevice"
_USABLE_MB_OF_A_GIB = 983  # an instance's system takes the rest
# CPUs, GPUs and GiB.
_GENERIC = {
    **{
        f"gpu.{size}": (8 << n, 1 << n, 32 << n)
        for n, size in enumerate(("small", "medium", "large", "xlarge"))
    },
    "cpu.nano": (1, 0, 0.5),
    "cpu.micro": (1, 0, 1),
    "cpu.small": (1, 0, 2),
    "cpu.medium": (2, 0, 4),
    "cpu.large": (2, 0, 8),
    "cpu.xlarge": (8, 0, 32),
}
# CPUs, GPUs, GiB, network adapters and Neuron chips.
_AWS = {
    "t3.medium": (2, 0, 4, 0, 0),
    "m5.2xlarge": (8, 0, 32, 0, 0),
    "p3.2xlarge": (8, 1, 61, 0, 0),
    "p3.8xlarge": (32, 4, 244, 0, 0),
    "p3.16xlarge": (64, 8, 488, 0, 0),
    "p3dn.24xlarge": (96, 8, 768, 1, 0),
    "p4d.24xlarge": (96, 8, 1152, 4, 0),
    "p4de.24xlarge": (96, 8, 1152, 4, 0),
    "p5.48xlarge": (192, 8, 2048, 32, 0),
    **{
        f"{family}.{f'{size}' if size > 1 else ''}xlarge": (4 * size, 1, 16 * size, int(size >= 8), 0)
        for family in ("g4dn", "g5")
        for size in (1, 2, 4, 8, 16)
    },
    "g4dn.12xlarge": (48, 4, 192, 1, 0),
    "g4dn.metal": (96, 8, 384, 1, 0),
    "g5.12xlarge": (48, 4, 192, 1, 0),
    "g5.24xlarge": (96, 4, 384, 1, 0),
    "g5.48xlarge": (192, 8, 768, 1, 0),
    "trn1.2xlarge": (8, 0, 32, 0, 1),
    "trn1.32xlarge": (128, 0, 512, 8, 16),
}


class _UnknownResource(UsageError, KeyError):
    __str__ = UsageError.__str__


class _Named(Mapping[str, Resource]):
    """Packages add to it through the entry-point group `torchx.named_resources`."""

    def __getitem__(self, name: str) -> Resource:
        for entry in importlib.metadata.entry_points(group="torchx.named_resources", name=name):
            added: Resource = entry.load()()
            return added
        if name in ("NULL", "MISSING"):
            return NULL_RESOURCE
        if name in _GENERIC:
            cpus, gpus, memory = _GENERIC[name]
            return Resource(cpus, gpus, int(memory * GiB))
        if not name.startswith("aws_") or (instance := name.removeprefix("aws_")) not in _AWS:
            raise _UnknownResource(f"There is no resource named {name!r}. {suggest(name, self)}")
        cpus, gpus, memory, adapters, chips = _AWS[instance]
        devices = {device: count for device, count in ((_EFA, adapters), (_NEURON, chips)) if count}
        return Resource(cpus, gpus, memory * _USABLE_MB_OF_A_GIB, {INSTANCE_TYPE: instance}, devices)

    def __iter__(self) -> Iterator[str]:
        added = importlib.metadata.entry_points(group="torchx.named_resources").names
        return iter(dict.fromkeys([*_GENERIC, *(f"aws_{name}" for name in _AWS), *added]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


named_resources: Mapping[str, Resource] = _Named()


def get_named_resources(res: str) -> Resource:
    return named_resources[res]


def resource(
    cpu: int | None = None, gpu: int | None = None, memMB: int | None = None, h: str | None = None
) -> Resource:
    """The name `h` beats the numbers."""
    return named_resources[h] if h else Resource(cpu or 2, gpu or 0, memMB or GiB)
