"""Programs for Lightning and Hugging Face that use torchgang only to cause their faults."""

import os
import signal
import sys
from pathlib import Path

import torch
from support import wait_until

import torchgang as tg
from torchgang._resume.auto import pace
from torchgang._resume.budget import Budget
from torchgang._worker import stops
from torchgang._worker.checkpoints import transfer

KILL, NOTICE = signal.SIGKILL, signal.SIGTERM


class Faults:
    """One for each attempt: a place in the program, a signal, and the rank that gets it."""

    def __init__(self, faults, often=True):
        me, self._has_trained = tg.context(), False
        self._next = faults[me.attempt] if me.attempt < len(faults) else (None, None, None)
        pace.BUDGET = Budget(share=1e9, floor=0) if often else Budget(floor=1e9)
        save = transfer.save

        def save_and_wait(*args, **kwargs):  # so that a test knows what a kill costs
            (saving := save(*args, **kwargs)).result()
            return saving

        transfer.save = save_and_wait

    def at(self, *place):
        if not self._has_trained and "after" not in place and not tg.context().rank:
            self._has_trained = True
            print(f"\nfirst step: {' '.join(map(str, place))}\n", end="", flush=True)
        where, number, rank = self._next
        if place == where:
            self._next = None, None, None
            if tg.context().rank == rank:
                os.kill(os.getpid(), number)
            if number == NOTICE:
                wait_until(stops._decided.is_set)


def layers():
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))


def weights(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


def lightning(faults, often=True, callback=False, finds=False, data=None, **options):
    """Two fits of three epochs, and what follows them."""
    import pytorch_lightning as pl
    from torch.utils.data import DataLoader

    from torchgang.integrations.lightning import GangCallback

    me, faults, rows = tg.context(), Faults(faults, often), []

    class Model(pl.LightningModule):
        def __init__(self, number):
            super().__init__()
            self.layers, self.number, self.lr = layers(), number, 0.05
            self.register_buffer("epochs", torch.zeros(()))

        def on_train_epoch_start(self):
            self.target = 1 + self.current_epoch
            self.epochs += 1

        def training_step(self, batch):
            if isinstance(batch, dict):
                batch = batch["x"][:, None].expand(-1, 3) / 50
            if self.trainer.checkpoint_callback:  # not in lr_find
                faults.at(self.number, self.global_step)
                rows.extend(batch[:, 0].tolist())
            return (self.layers(batch) - getattr(self, "target", 1)).square().mean()

        def validation_step(self, batch):
            self.log("val", float(self.current_epoch))  # so the first is the best

        def on_validation_end(self):
            if not callback and not self.trainer.sanity_checking:
                tg.report(step_of_fit=self.global_step)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    pl.seed_everything(0)
    table, models, found = torch.rand(48, 3), [Model(0), Model(1)], []
    torch.manual_seed(me.rank)
    for model in models:
        callbacks = [pl.callbacks.ModelCheckpoint(monitor="val")]
        callbacks += [GangCallback()] if callback else []
        callbacks += [pl.callbacks.LearningRateFinder(max_lr=0.01, num_training_steps=25)] * (finds == "in")
        callbacks += [pl.callbacks.EarlyStopping("val", patience=1)] if model.number else []
        trainer = pl.Trainer(
            **{"max_epochs": 3, "accumulate_grad_batches": 2, "enable_model_summary": False, **options},
            callbacks=callbacks,
            logger=pl.loggers.CSVLogger(f"logs-{model.number}"),
        )
        loaders = DataLoader(table if data is None else data, 2, shuffle=True), DataLoader(table, 48)
        if finds is True:
            pl.tuner.Tuner(trainer).lr_find(model, loaders[0], max_lr=0.01, num_training=25)
        trainer.fit(model, *loaders)
        best = Path(trainer.checkpoint_callback.best_model_path)
        kept = None if me.rank else (sorted(os.listdir(best.parent)), torch.load(best)["global_step"])
        score = trainer.callback_metrics["val"].item()
        found.append((weights(model), trainer.global_step, best.name, kept, score))
        faults.at(model.number, "after")
    return found, rows


def hugging_face(faults, often=True, data=None, resume=None, tied=False, **options):
    sys.modules["kernels"] = None  # it would take the tests' module for a library of that name
    import transformers

    faults, rows = Faults(faults, often), []

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers()
            self.again = self.layers[0] if tied else None

        def forward(self, x, labels):
            if self.training:
                faults.at(trainer.state.global_step)
                rows.extend(labels.tolist())
            x = x.float() if x.dim() > 1 else x[:, None].expand(-1, 3) / 50
            return {"loss": (self.layers(x) - 1).square().mean(), "logits": x}

    class Subclass(transformers.Trainer):
        def train(self, *args, **kwargs):
            return super().train(*args, **kwargs)

    torch.manual_seed(0)
    table = [{"x": x, "labels": number} for number, x in enumerate(torch.rand(48, 3))]
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 3}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 3}
    arguments = transformers.TrainingArguments("out", **{**quiet, **sizes, "learning_rate": 0.01, **options})
    trainer = Subclass(
        Model(),
        arguments,
        train_dataset=table if data is None else data,
        eval_dataset=table[:6],
        compute_metrics=lambda _: {"age": trainer.state.global_step},  # so the first is the best
        callbacks=[transformers.EarlyStoppingCallback(3)] if arguments.load_best_model_at_end else [],
    )
    torch.manual_seed(tg.context().rank)
    output = trainer.train(resume_from_checkpoint=resume)
    faults.at("after")
    kept = sorted(path.name for path in Path("out").glob("*"))
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    found = weights(trainer.model), output.global_step, output.training_loss, losses, torch.rand(1).item()
    return (*found, kept), rows
