"""The mathematics, on NumPy arrays: statistics that merge, E-steps, M-steps, rotations and criteria."""
