"""What it costs only to read a table: a stream of Arrow batches from the library that we use, on its own threads."""

from pathlib import Path

from benchmarks.trial import Trial


def read_parquet(trial: Trial) -> None:
    import pyarrow.parquet as pq

    files = sorted(trial.store.iterdir())
    trial.time(lambda: sum(len(batch) for path in files for batch in pq.ParquetFile(path).iter_batches()))


def parse_csv(trial: Trial) -> None:
    import duckdb

    def parse(path: Path) -> int:
        with duckdb.connect() as connection:
            return sum(len(batch) for batch in connection.read_csv(str(path)).to_arrow_reader(2**15))

    trial.time(lambda: sum(map(parse, sorted(trial.store.iterdir()))))
