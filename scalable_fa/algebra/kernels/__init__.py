"""The hot loops. Each is written in NumPy here, and has a twin of the same name in `compiled/`: see `twins.py`."""
