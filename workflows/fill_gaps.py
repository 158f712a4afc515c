"""Fill the gaps of a gridded record, such as clouds over the sea, and say how sure each filled value is.

    python fill_gaps.py 'sst-*.nc' sst filled.zarr

The number of patterns, and whether they carry on from one image to the next, are chosen by filling values that are
hidden for the purpose. That also calibrates the deviations.
Observed values are kept, and land stays missing. After an interruption, run it again and it resumes.
"""

import argparse
import logging
import shutil

import xarray as xr

import scalable_fa as sfa

SIZES = (2, 5, 10, 20)


def _orders(record: xr.DataArray) -> list[int]:
    """Those of the dynamics to try. They need images that follow one another in steps of one size."""
    try:
        sfa.plan(sfa.PPCA(1, dynamics=1), record)
    except ValueError as reason:
        logging.info("each image is filled by itself: %s", reason)
        return [0]
    return [0, 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("record")
    parser.add_argument("variable")
    parser.add_argument("output", help="replaced if it exists")
    parser.add_argument("-k", type=int, action="append", help="a number of patterns to try (default: 2, 5, 10 and 20)")
    given = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    record = sfa.open_data(given.record, given.variable)[given.variable]
    checkpoint = f"{given.output.rstrip('/')}.checkpoint"
    images = record.sizes.get("time", len(record))
    most = min(images, record.size // images) // 2
    sizes = given.k or sorted({max(1, min(size, most)) for size in SIZES})
    chosen = sfa.select(
        sfa.PPCA(), record, "impute", n_components=sizes, dynamics=_orders(record), checkpoint=checkpoint
    )
    logging.info("errors in filling hidden values:\n%s", chosen.table.to_string(index=False))
    filled, deviation = chosen.best.impute(record, return_std=True)
    result = xr.Dataset({given.variable: filled, f"{given.variable}_std": deviation})
    sfa.write(result, given.output, overwrite=True)
    shutil.rmtree(checkpoint)
    logging.info("wrote %s", given.output)


if __name__ == "__main__":
    main()
