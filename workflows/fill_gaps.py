"""Fill the gaps of a gridded record, such as clouds over the sea, and say how sure each filled value is.

    python fill_gaps.py 'sst-*.nc' sst filled.zarr

Observed values are kept, and land stays missing. After an interruption, run it again and it resumes.
"""

import argparse
import logging
import shutil

import xarray as xr

import scalable_fa as sfa


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("record")
    parser.add_argument("variable")
    parser.add_argument("output", help="replaced if it exists")
    parser.add_argument("-k", type=int, default=10, help="the number of patterns")
    given = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    record = sfa.open_data(given.record, given.variable)[given.variable]
    checkpoint = f"{given.output.rstrip('/')}.checkpoint"
    model = sfa.PPCA(given.k).fit(record, checkpoint=checkpoint)
    filled, deviation = model.impute(record, return_std=True)
    result = xr.Dataset({given.variable: filled, f"{given.variable}_std": deviation})
    sfa.write(result, given.output, overwrite=True)
    shutil.rmtree(checkpoint)
    logging.info("wrote %s", given.output)


if __name__ == "__main__":
    main()
