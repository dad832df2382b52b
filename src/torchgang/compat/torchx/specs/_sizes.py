"""The sizes that TorchX gives its named resources."""

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
EFA, NEURON = "vpc.amazonaws.com/efa", "aws.amazon.com/neurondevice"
USABLE_MB_OF_A_GIB = 983  # an instance's system takes the rest
# CPUs, GPUs and GiB.
GENERIC = {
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
AWS = {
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
