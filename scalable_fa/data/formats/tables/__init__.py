"""Tables of named columns, on disk or on their way from another library. They need the extra `tables`."""
