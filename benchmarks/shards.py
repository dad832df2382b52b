"""Reading a shard beside pyspark's own loader, from the same file in the same worker."""

import time
from statistics import median

import numpy
import pyarrow
from table import against, row

import torchgang as tg

ROUNDS = 3


def reading() -> None:
    import lab
    from pyspark.ml.functions import array_to_vector

    from torchgang.compat.pyspark import TorchDistributor

    def epochs(rows: int) -> list[float]:
        from pyspark.ml.torch.distributor import _get_spark_partition_data_loader as theirs

        from torchgang.compat import _partitions

        def seconds(batches) -> float:
            start = time.perf_counter()
            assert sum(1 for _ in batches) == rows // 64
            return time.perf_counter() - start

        shard = _partitions._partition
        loaders = [shard.batches(64), shard.batches(64, shuffle=True), theirs(rows, 64, num_workers=0)]
        rounds = [list(map(seconds, loaders)) for _ in range(ROUNDS)]
        return list(map(median, zip(*rounds, strict=True)))

    session, rows = lab.spark_session(executors=1), 256_000
    arrays = session.range(0, rows, 1, 1).selectExpr("id", f"array({', '.join(['float(rand())'] * 32)}) AS x")
    for kind, frame in (("arrays", arrays), ("ML vectors", arrays.withColumn("x", array_to_vector("x")))):
        ordered, shuffled, theirs = TorchDistributor(1, False, False)._train_on_dataframe(epochs, frame, rows)
        against(f"An epoch of {rows:,} {kind}", ordered, "pyspark's loader", theirs)
        against("The same, shuffled", shuffled, "pyspark's loader, in order", theirs)
    session.stop()


def memory() -> None:
    def peak(data: tg.Shard) -> float:
        assert sum(len(batch["x"]) for batch in data.batches(1024, shuffle=True)) == len(data)
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000

    values = numpy.random.default_rng(0).random(32 * 100_000, "float32")
    block = pyarrow.table({"x": pyarrow.FixedSizeListArray.from_arrays(values, 32)})
    small, large = (tg.Gang(1).run(peak, tg.shard(pyarrow.concat_tables([block] * n))) for n in (20, 200))
    row(
        "A worker's peak memory for 2.6 GB of rows, shuffled",
        f"{large:.0f} MB",
        f"a tenth of them {small:.0f} MB",
        f"{large / small:.2f}",
    )
