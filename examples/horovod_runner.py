"""A HorovodRunner notebook with its two imports changed. On Spark, pass np=2."""

import torch

import torchgang.compat.horovod.torch as hvd
from torchgang.compat.horovod import HorovodRunner


def train(learning_rate):
    hvd.init()
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate * hvd.size())
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    for _ in range(50):
        inputs = torch.randn(16, 1)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), 3 * inputs).backward()
        optimizer.step()
    return hvd.allgather(model.weight.detach()[0])


if __name__ == "__main__":
    print("slopes", HorovodRunner(np=-2).run(train, learning_rate=0.1).round(decimals=2).tolist())
