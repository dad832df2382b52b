"""What the workers of a `SparkTorch` run."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import rpc

from torchgang._data.shard import Shard
from torchgang._spec.errors import UsageError
from torchgang._worker.context import context
from torchgang._worker.metrics import report
from torchgang.compat.sparktorch import _texts


@dataclass(frozen=True)
class TrainingPlan:
    recipe: bytes
    features: str
    labels: str | None
    steps: int
    held_out: float
    batch: int
    patience: int
    verbose: int
    compile_mode: str | None
    locks: bool


class _Trainer:
    """One worker's model and rows."""

    def __init__(self, plan: TrainingPlan, rows: Shard) -> None:
        self._plan, self._device = plan, context().device
        self.model, self._criterion, self.make_optimizer = _texts.build(plan.recipe)
        self.model.to(self._device)
        if not len(rows):
            raise UsageError(f"Of the {rows.total} rows, this worker has got none. Lower `partitions`.")
        whole = rows[:]
        self._inputs, self._targets = (
            self._numbers(whole, name or plan.features) for name in (plan.features, plan.labels)
        )
        order = torch.randperm(len(rows))
        self._held_out, self._training = order.tensor_split([int(len(rows) * plan.held_out)])

    def losses(self, model: Any) -> Iterator[float]:
        """Leaves each step's gradients in the model, and yields the loss that early stopping goes by."""
        plan = self._plan
        model = torch.compile(model, mode=plan.compile_mode) if plan.compile_mode else model
        for step in range(plan.steps):
            model.zero_grad()
            chosen = self._training
            if 0 < plan.batch < len(chosen):
                chosen = chosen[torch.randint(len(chosen), [plan.batch])]
            (loss := self._loss(model.train(), chosen)).backward()
            found = {"loss": loss.item()}
            if len(self._held_out):
                with torch.no_grad():
                    found["val_loss"] = self._loss(self.model.eval(), self._held_out).item()
            report(found, step=step)
            if plan.verbose:
                print(f"step {step}:", ", ".join(f"{name} {value:.5g}" for name, value in found.items()))
            yield found.get("val_loss", found["loss"])

    def _numbers(self, batch: dict[str, Any], name: str) -> Any:
        if not torch.is_tensor(batch[name]):
            raise UsageError(f"The column {name!r} must hold numbers, or vectors that all have one size.")
        return batch[name].to(self._device, torch.float32).reshape(len(batch[name]), -1)

    def _loss(self, model: Any, chosen: Any) -> Any:
        outputs, targets = model(self._inputs[chosen]), self._targets[chosen]
        names_a_class = outputs.numel() != targets.numel() and targets.shape[1] == 1
        return self._criterion(outputs, targets[:, 0].long() if names_a_class else targets.view_as(outputs))


class _EarlyStopping:
    def __init__(self, steps: int) -> None:
        self._steps, self._best, self._since = steps, math.inf, 0

    def should_stop(self, loss: float) -> bool:
        self._best, self._since = (loss, 0) if loss < self._best else (self._best, self._since + 1)
        return 0 < self._steps <= self._since


def train_synchronously(plan: TrainingPlan, rows: Shard) -> dict[str, Any]:
    trainer, stopping = _Trainer(plan, rows), _EarlyStopping(plan.patience)
    optimizer = trainer.make_optimizer()
    model = torch.nn.parallel.DistributedDataParallel(trainer.model, find_unused_parameters=True)
    for loss in trainer.losses(model):
        optimizer.step()
        if plan.patience > 0:
            dist.all_reduce(total := torch.tensor(loss, device=context().device))
            if stopping.should_stop(total.item()):
                break
    return _weights(trainer.model)


def _weights(model: Any) -> dict[str, Any]:
    return {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}


class _ParameterServer:
    def __init__(self, plan: TrainingPlan) -> None:
        self._model, _, make_optimizer = _texts.build(plan.recipe)
        self._optimizer = make_optimizer()
        self._trainers = len(context().ranks("trainer"))
        self._lock = threading.Lock()
        self._reading = self._lock if plan.locks else contextlib.nullcontext()
        self._stopping, self._losses, self._stopped = _EarlyStopping(plan.patience), list[float](), False
        self._left = threading.Semaphore(0)

    def pull(self) -> dict[str, Any]:
        with self._reading:
            return _weights(self._model)

    def push(self, gradients: list[Any], buffers: list[Any], loss: float) -> bool:
        """Returns whether to stop. An optimizer is not thread-safe, so only reading goes without the lock."""
        with self._lock, torch.no_grad():
            for parameter, gradient in zip(self._model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            for own, theirs in zip(self._model.buffers(), buffers, strict=True):
                own.copy_(theirs)
            self._optimizer.step()
            self._losses.append(loss)
            if len(self._losses) == self._trainers:
                self._stopped |= self._stopping.should_stop(sum(self._losses))
                self._losses.clear()
            return self._stopped

    def leave(self) -> None:
        self._left.release()

    def last_weights(self) -> dict[str, Any]:
        for _ in range(self._trainers):
            self._left.acquire()
        return self.pull()


_server: _ParameterServer
_serving = threading.Event()


def serve(plan: TrainingPlan) -> None:
    global _server
    _server = _ParameterServer(plan)
    _serving.set()


def _answer(method: str, *args: Any) -> Any:
    _serving.wait()
    return getattr(_server, method)(*args)


def train_asynchronously(plan: TrainingPlan, rows: Shard) -> dict[str, Any] | None:
    def ask(method: str, *args: Any) -> Any:
        return rpc.rpc_sync("server-0", _answer, (method, *args), timeout=0)

    trainer = _Trainer(plan, rows)
    model = trainer.model
    model.load_state_dict(ask("pull"))
    for loss in trainer.losses(model):
        gradients = [None if each.grad is None else each.grad.cpu() for each in model.parameters()]
        if ask("push", gradients, [each.cpu() for each in model.buffers()], loss):
            break
        model.load_state_dict(ask("pull"))
    ask("leave")
    return None if context().rank else ask("last_weights")
