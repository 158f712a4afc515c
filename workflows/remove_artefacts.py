"""Remove the independent sources that follow a reference channel, such as blinks or a heartbeat.

    python remove_artefacts.py recording.zarr eeg eog cleaned.zarr

After an interruption, run it again and it resumes.
"""

import argparse
import logging
import shutil

import scalable_fa as sfa


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording")
    parser.add_argument("signals", help="the variable to clean: time by channel")
    parser.add_argument("reference", help="the variable that records the artefact: one value at each time")
    parser.add_argument("output", help="replaced if it exists")
    parser.add_argument("-k", type=int, help="the number of sources; by default as many as there can be")
    parser.add_argument("--threshold", type=float, default=0.5, help="the least correlation to remove")
    given = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    recording = sfa.open_data(given.recording, [given.signals, given.reference])
    signals, checkpoint = recording[given.signals], f"{given.output.rstrip('/')}.checkpoint"
    model = sfa.ICA(given.k).fit(signals, checkpoint=checkpoint)
    sources, correlations = model.find_sources(signals, recording[given.reference], return_correlation=True)
    artefacts = sources[abs(correlations) >= given.threshold]
    logging.info("removing sources %s; the strongest correlations are %s", artefacts, correlations[:5].round(2))
    sfa.write(model.remove(signals, artefacts), given.output, overwrite=True)
    shutil.rmtree(checkpoint)
    logging.info("wrote %s", given.output)


if __name__ == "__main__":
    main()
