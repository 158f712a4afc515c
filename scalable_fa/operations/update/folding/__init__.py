"""From the pieces that wait in the ledger to a new model."""
