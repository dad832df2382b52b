"""`Gang.tune`: Optuna chooses the parameters, and judges the trials."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torchgang._client.owned_job import OwnedJob
from torchgang._client.request import Held, JobRequest
from torchgang._client.targets.resolve import Target
from torchgang._control.plans import LaunchOptions
from torchgang._protocol.measures import Measure
from torchgang._records.facts import Facts
from torchgang._records.record import Record
from torchgang._spec.checks import positive, refuse, whole
from torchgang._spec.errors import Error, JobFailed, UsageError, warn
from torchgang._spec.options import JobOptions
from torchgang._spec.settings import home
from torchgang._tracking import parameters
from torchgang._tracking.base import Subject
from torchgang._tracking.trackers import Trackers
from torchgang._tuning import samplers
from torchgang._tuning.folders import Project
from torchgang._tuning.identity import Identity
from torchgang._tuning.live_table import TrialTable
from torchgang._tuning.objective import Objective
from torchgang._tuning.printed import Printed
from torchgang._tuning.results import FAILED, PRUNED, RUNNING, SUCCEEDED, Study, Trial, best_of
from torchgang._tuning.runner import TrialRunner
from torchgang._tuning.space import Space
from torchgang._tuning.storage import Store, load_optuna, quiet
from torchgang._tuning.trial import FILES, Goal, LiveTrial, stored_trial
from torchgang.engines import Engine

GIVE_UP_AFTER = 5


@dataclass(frozen=True)
class Request:
    """The arguments of `Gang.tune`."""

    target: object
    space: object
    minimize: object = None
    maximize: object = None
    trials: int | None = None
    timeout: float | None = None
    parallel: int | None = None
    sampler: Any = "tpe"
    pruner: Any = None
    seed: int | None = None
    fixed: Mapping[str, Any] | None = None
    args: Sequence[Any] = ()
    pattern: str | None = None
    local_rank_flag: str | None = None
    storage: object = None
    name: str | None = None
    show: str = "table"

    def __post_init__(self) -> None:
        for name in ("sampler", "pruner", "show"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, getattr(self, name).lower())
        goals = [goal for goal in (self.minimize, self.maximize) if goal is not None]
        if len(goals) != 1 or not (goals[0] is True or (isinstance(goals[0], str) and goals[0])):
            raise UsageError("Give either minimize or maximize, with the metric's name: minimize='loss'.")
        for name, least in (("trials", 1), ("parallel", 1), ("seed", 0)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole(name, getattr(self, name), least))
        if self.timeout is not None:
            positive("timeout", self.timeout)
        if self.trials is None and self.timeout is None and self.sampler != "grid":
            raise UsageError("The search would never end. Give trials, a timeout, or sampler='grid'.")
        if self.fixed is not None and not isinstance(self.fixed, Mapping):
            raise UsageError(f"fixed is a {type(self.fixed).__name__}: give a dict of arguments by name.")
        if self.local_rank_flag not in (None, "--local-rank", "--local_rank"):
            refuse("local_rank_flag", self.local_rank_flag, "give '--local-rank' or '--local_rank'")
        if self.local_rank_flag and callable(self.target):
            refuse("local_rank_flag", self.local_rank_flag, "a function has tg.context().local_rank instead")
        if self.show not in ("table", "output", "nothing"):
            refuse("show", self.show, "give 'table', 'output' or 'nothing'")
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            refuse("name", self.name, "give a text")

    def goal(self) -> Goal:
        name = self.minimize or self.maximize
        metric = name if isinstance(name, str) else None
        reads_output = self.pattern is not None or (metric and not callable(self.target))
        printed = Printed(metric or "value", self.pattern) if reads_output else None
        return Goal(metric, self.maximize is not None, printed)


def run(engine: Engine, options: JobOptions, held: Held | None, request: Request) -> Study:
    if options.detach or options.fewest_workers:
        what = "detach=True" if options.detach else "a range of workers, as its trials must be alike"
        raise UsageError(f"A search does not go with {what}. Leave that out.")
    space, goal = Space(request.space), request.goal()
    objective = Objective(request.target, space, request.fixed or {}, request.args, options, engine.remote)
    sampling, pruner = (
        samplers.Sampling(request.sampler, space, request.seed),
        samplers.pruner(request.pruner),
    )
    if pruner and not engine.capabilities.live_logs:
        warn(f"On {engine!r} reports arrive only when a trial has ended, so none will be pruned.")
        pruner = None
    identity = {
        "the metric": goal.label,
        "the grid": sampling.grid and repr(sampling.grid),
        **{f"the parameter `{name}`": outline for name, outline in space.outline().items()},
    }
    setup = {"`workers`": str(options.workers), "`pattern`": str(request.pattern), **objective.code}
    with contextlib.ExitStack() as stack:
        store = Store(request.storage, request.name, stack)
        study = store.open(
            Identity(identity, objective.fingerprint, setup, goal.maximize), options.force_resume
        )
        study.pruner = pruner or load_optuna().pruners.NopPruner()
        sampling.set_aside.update(store.set_aside)
        others = sum(map(_is_beside_the_grid, store.trials(study)))
        total = min(request.trials or math.inf, sampling.size + others)
        board = TrialTable(request.show, goal.label, goal.maximize, None if total == math.inf else int(total))
        # A controller in the cluster cannot reach the search's folder.
        keeps_checkpoints = bool(options.checkpoint_dir) or engine.runs_controller_here()
        subject = Subject(f"search of {objective.program.name}", store.id, objective.params)
        trackers = Trackers(board.tell)
        trackers.begin(options.log_to or (), subject)
        options = replace(options, log_to=None)  # only the search knows how a trial has gone
        plan = _Plan(
            study, store, space, objective, sampling, goal, board, total, options, keeps_checkpoints, trackers
        )
        stack.push(plan.close_trackers)
        if not engine.remote and plan.remaining():
            never = [store.folder, home(), options.checkpoint_dir or home()]
            plan.project = Project(objective.program, never, options.outputs or ())
        facts = Facts(search=store.id, study=store.whereabouts())
        launch = LaunchOptions(1, local_rank_flag=request.local_rank_flag)
        conductor = TrialRunner(
            JobRequest(engine, options, Target(objective.program), launch, held=held, facts=facts),
            board,
            request.parallel,
            request.timeout,
            str(store.folder),
        )
        try:
            conductor.run(plan)
        except KeyboardInterrupt:
            board.tell(f"the search was interrupted. To go on, run it again with storage={store.shown}")
            raise
        finally:
            board.close()
        if plan.failures and all(each.state == FAILED for each in plan.trials()):
            plan.give_up()
        plan.sum_up()
    return Study(plan.trials(), goal.label, goal.maximize, study, store.given)


def _is_beside_the_grid(frozen: Any) -> bool:
    """Whether someone else has added it to the study."""
    return not samplers.has_point(frozen) and bool(frozen.params or frozen.state.name != "RUNNING")


@dataclass
class _Plan:
    study: Any
    store: Store
    space: Space
    objective: Objective
    sampling: samplers.Sampling
    goal: Goal
    board: TrialTable
    total: float
    options: JobOptions
    keeps_checkpoints: bool
    trackers: Trackers
    project: Project | None = None  # on other machines, each job has a folder of its own anyway

    def __post_init__(self) -> None:
        self.failures: list[tuple[Trial, JobFailed]] = []  # of the first trials
        self._first: list[int] = []  # the trials that this run has begun with
        self.reruns = self.options.max_disruptions is None
        self._best_record: Record | None = None
        self._last_record: Record | None = None
        begun = [trial for trial in self.store.trials(self.study) if trial.state.name != "WAITING"]
        self._unfinished = collections.deque(trial.number for trial in begun if not trial.state.is_finished())
        self._begun = len(begun)
        for trial in begun:
            self.board.update(self._stored(trial), quietly=True)
        self.has_worked = any(trial.state in (SUCCEEDED, PRUNED) for trial in self.trials())
        if begun:
            self.sampling.resume()
            finished = len(begun) - len(self._unfinished)
            self.board.tell(
                f"resuming the search in {self.store.shown}, where {finished} trials have finished"
            )

    def trials(self) -> list[Trial]:
        return [trial for _, trial in sorted(self.board.trials.items())]

    def remaining(self) -> float:
        return len(self._unfinished) + max(0, self.total - self._begun)

    def next(self) -> LiveTrial:
        """A trial that was interrupted runs again under its own number, and so finds its checkpoints."""
        self.store.check_still_ours()
        earlier = None
        if self._unfinished:
            trial, earlier = self._reopen(self._unfinished.popleft())
        else:
            self.study.sampler = self.sampling.for_trial(self._begun)
            self._begun += 1
            trial = self.study.ask()
        self._first += [trial.number] * (len(self._first) < GIVE_UP_AFTER)
        folder = self.store.trial_folder(trial.number)
        blank = Trial(trial.number, RUNNING, self.space.draw(trial), _files=os.fspath(folder / FILES))
        live = LiveTrial(trial, self._with_options(blank), self.goal, folder, self)
        if not self.keeps_checkpoints:
            live.checkpoint_dir = None
        if earlier:
            live.recall(earlier)
        params = {**self.objective.params, **parameters.of_call(blank.params)}
        live.trackers = self.trackers.child(Subject(f"trial-{trial.number}", self.store.id, params))
        self.rebuild(live)
        return live

    def rebuild(self, entry: LiveTrial) -> None:
        target = self.objective.target(entry.view.params)
        program, variables = target.program, {**target.variables, **entry.trackers.variables}
        if self.project:
            root = self.store.trial_folder(entry.number) / FILES
            try:
                program = self.project.lay_out(root)
            except OSError as error:
                raise Error(
                    f"A trial's working folder cannot be made in {root}: {error.strerror}. Make room there, "
                    "or give a folder on another disk as `storage`."
                ) from None
            variables = {**variables, "PWD": program.cwd}
        entry.target = replace(target, program=program, variables=variables)

    def ran(self, trial: LiveTrial, job: OwnedJob) -> None:
        self._last_record, folder = job.record, self.store.trial_folder(trial.number)
        if self.project:
            self.project.clear(folder / FILES)
        if job.record.checkpoints.is_dir():  # from a controller in the cluster
            with contextlib.suppress(OSError):
                shutil.copytree(job.record.checkpoints, folder, dirs_exist_ok=True)
                shutil.rmtree(job.record.checkpoints)

    def misread(self, problem: str) -> NoReturn:
        if not self.has_worked:
            self.store.give_up(self.study)
        raise UsageError(problem)

    def sum_up(self) -> None:
        values = [trial.value for trial in self.trials() if trial.state == SUCCEEDED]
        if len(values) > 1 and len(set(values)) == 1:
            self.board.tell(
                f"all trials have the same {self.goal.label}. If they resume from a file that was in the "
                "project before the search, move that away"
            )
        best = best_of(self.trials(), self.goal.maximize)
        if best and (files := best.outputs()):
            folder = os.path.commonpath([path.parent for path in files])
            self.board.tell(f"each trial has a folder of its own. The best one's files are in {folder}")

    def changed(self, trial: Trial, error: JobFailed | None = None) -> None:
        self.board.update(trial)
        self.has_worked |= trial.state in (SUCCEEDED, PRUNED)
        if trial.state == SUCCEEDED and best_of(self.trials(), self.goal.maximize) is trial:
            self._keep_logs_of_best()
        # Later ones do not count: a crash is quick, and a good trial may still be running.
        if trial.state == FAILED and error and not self.has_worked and trial.number in self._first:
            self.failures.append((trial, error))
            if len(self.failures) == GIVE_UP_AFTER:
                self.give_up()

    def close_trackers(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (best := best_of(self.trials(), self.goal.maximize)) is not None:
            self.trackers.log(
                [Measure(0, {f"best_{self.goal.label}": best.value, "best_trial": best.number})]
            )
        state = SUCCEEDED if error is None else FAILED if isinstance(error, Exception) else "cancelled"
        self.trackers.close(state, str(error or "").partition("\n")[0])
        self.trackers.wait()

    def exhausted(self) -> None:
        self.total = self._begun

    def give_up(self) -> None:
        self.store.give_up(self.study)
        (first, error), count = self.failures[0], len(self.failures)
        lead = (
            f"The first {count} trials have all failed" if count > 1 else "The search's only trial has failed"
        )
        params = ", ".join(f"{name}={value!r}"[:100] for name, value in first.params.items())
        error.args = (f"{lead}. Trial {first.number}, with {params}:\n{error}",)
        raise error

    def _keep_logs_of_best(self) -> None:
        for record, best in ((self._last_record, True), (self._best_record, False)):
            if record:
                record.update(best=best)
        self._best_record = self._last_record

    def _reopen(self, number: int) -> tuple[Any, Any]:
        """The trial, and what is stored of it."""
        optuna, backend = load_optuna(), self.store.backend
        study_id = backend.get_study_id_from_name(self.study.study_name)
        trial_id = backend.get_trial_id_from_study_id_trial_number(study_id, number)
        frozen, place = backend.get_trial(trial_id), number - sum(n < number for n in self.store.set_aside)
        if self.sampling.repeats and 0 < len(frozen.params) < len(self.space.dimensions):
            # The caller died between two parameters. Drawn alone, the rest would get other random numbers.
            with quiet():
                twin = optuna.create_study(
                    direction=self.study.direction, sampler=self.sampling.for_trial(place)
                )
            twin.add_trials(self.study.get_trials(deepcopy=False)[:number])
            self.space.draw(again := twin.ask())
            for name in again.params.keys() - frozen.params.keys():
                kind = again.distributions[name]
                backend.set_trial_param(trial_id, name, kind.to_internal_repr(again.params[name]), kind)
        self.study.sampler = self.sampling.for_trial(place)
        return optuna.Trial(self.study, trial_id), copy.deepcopy(frozen)

    def _checkpoints(self, number: int) -> str | None:
        if chosen := self.options.checkpoint_dir:
            base, mark, query = chosen.partition("?") if "://" in chosen else (chosen, "", "")
            return f"{base.rstrip('/')}/{self.store.id}/trial-{number}{mark}{query}"
        return os.fspath(self.store.trial_folder(number))

    def _stored(self, frozen: Any) -> Trial:
        trial = stored_trial(
            frozen, self.space.values_of(frozen.params), self.store.trial_folder(frozen.number)
        )
        return self._with_options(trial)

    def _with_options(self, trial: Trial) -> Trial:
        return replace(
            trial, checkpoint_dir=self._checkpoints(trial.number), _map_location=self.options.map_location
        )
