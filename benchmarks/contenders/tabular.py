"""What it costs only to read a table: with the library that we use, on its own threads."""

from benchmarks.trial import Trial


def read_parquet(trial: Trial) -> None:
    import pyarrow.parquet as pq

    files = sorted(trial.store.iterdir())
    trial.time(lambda: sum(len(batch) for path in files for batch in pq.ParquetFile(path).iter_batches()))


def parse_csv(trial: Trial) -> None:
    import pyarrow.csv

    trial.time(lambda: sum(len(pyarrow.csv.read_csv(path)) for path in sorted(trial.store.iterdir())))
