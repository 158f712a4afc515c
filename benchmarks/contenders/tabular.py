"""What it costs only to read a table: a stream of Arrow batches from the library that we use, on its own threads."""

from benchmarks.trial import Trial


def read_parquet(trial: Trial) -> None:
    import pyarrow.parquet as pq

    files = sorted(trial.store.iterdir())
    trial.time(lambda: sum(len(batch) for path in files for batch in pq.ParquetFile(path).iter_batches()))


def parse_csv(trial: Trial) -> None:
    import duckdb

    trial.time(lambda: sum(len(batch) for batch in duckdb.read_csv(trial.input()).to_arrow_reader(2**15)))
