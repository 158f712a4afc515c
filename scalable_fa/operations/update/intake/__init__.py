"""From the files as they are now to new pieces in the ledger."""
