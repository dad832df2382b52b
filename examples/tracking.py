"""Sends a job's reports to MLflow, wherever MLFLOW_TRACKING_URI points, and to TensorBoard's ./runs."""

import mlflow

import torchgang as tg


def train(lr, steps):
    for step in range(steps):
        tg.report(loss=(1 - lr) ** step)
    if tg.context().rank == 0:
        mlflow.log_metric("workers", tg.context().world_size)  # lands in the same run


if __name__ == "__main__":
    mlflow.set_experiment("example")
    tg.Gang(2, log_to=["mlflow", "tensorboard"]).run(train, 0.5, steps=4)
    (run,) = mlflow.search_runs(max_results=1, output_format="list")
    print(run.info.status, sorted(run.data.params.items()), sorted(run.data.metrics.items()))
