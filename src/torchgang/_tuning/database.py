"""A study on a database server, which may drop connections, restart, and has 32 bits for a step."""

import copy
import time
from collections.abc import Callable
from typing import Any

_LONGEST_OUTAGE, _PAUSE = 120.0, 1.0
_FIRST_LARGE_STEP = 1 << 31
_STEP = "torchgang step "  # how the system attribute of such a step begins


def check_connections(engine: Any) -> None:
    """Have SQLAlchemy replace those that were dropped. `pool_pre_ping` cannot be set on the user's engine."""
    from sqlalchemy import event, exc

    def ping(connection: Any, *_: object) -> None:
        try:
            engine.dialect.do_ping(connection)
        except engine.dialect.dbapi.Error as error:
            raise exc.DisconnectionError from error

    if not vars(engine).get("_torchgang_pings"):
        engine._torchgang_pings = True
        event.listen(engine, "checkout", ping)


class Reconnector:
    """Waits for a server that has gone away. It repeats only the connecting, so nothing is stored twice."""

    def __init__(self, engine: Any, on_outage: Callable[[Exception], object]) -> None:
        from sqlalchemy import event

        self._on_outage = on_outage
        self._deadline: float | None = None  # of this outage, for all threads
        self._stopped = False
        event.listen(engine, "do_connect", self._connect)

    def stop(self) -> None:
        self._stopped = True

    def _connect(self, dialect: Any, record: object, args: Any, options: Any) -> Any:
        """None leaves the connecting to SQLAlchemy."""
        try:
            while not self._stopped:
                try:
                    connection = dialect.connect(*args, **options)
                except dialect.dbapi.Error as error:
                    if (deadline := self._deadline) is None:
                        self._deadline = deadline = time.monotonic() + _LONGEST_OUTAGE
                        self._on_outage(error)
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(_PAUSE)
                else:
                    self._deadline = None
                    return connection
        except KeyboardInterrupt:
            self.stop()  # or tidying up would wait again
            raise
        return None


class LargeSteps:
    """An Optuna storage that keeps the reports of large steps among a trial's system attributes."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return LargeSteps, (self._storage,)

    def set_trial_intermediate_value(self, trial_id: int, step: int, intermediate_value: float) -> None:
        if step < _FIRST_LARGE_STEP:
            self._storage.set_trial_intermediate_value(trial_id, step, intermediate_value)
        else:
            self._storage.set_trial_system_attr(trial_id, f"{_STEP}{step}", intermediate_value)

    def create_new_trial(self, study_id: int, template_trial: Any = None) -> Any:
        if template := copy.deepcopy(template_trial):
            for step in [step for step in template.intermediate_values if step >= _FIRST_LARGE_STEP]:
                template.system_attrs[f"{_STEP}{step}"] = template.intermediate_values.pop(step)
        return self._storage.create_new_trial(study_id, template)

    def get_trial(self, trial_id: int) -> Any:
        return _with_large_steps(self._storage.get_trial(trial_id))

    def get_best_trial(self, study_id: int) -> Any:
        return _with_large_steps(self._storage.get_best_trial(study_id))

    def get_all_trials(self, *args: Any, **options: Any) -> list[Any]:
        return list(map(_with_large_steps, self._storage.get_all_trials(*args, **options)))


def _with_large_steps(trial: Any) -> Any:
    """Change it in place, so that a trial in Optuna's cache costs this only once."""
    steps = [int(key.removeprefix(_STEP)) for key in trial.system_attrs if key.startswith(_STEP)]
    for step in sorted(steps):
        trial.intermediate_values[step] = trial.system_attrs.pop(f"{_STEP}{step}")
    return trial
