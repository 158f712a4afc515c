"""Rows in the forms in which a kernel sees them: dense panels, compact rows, and centred rows as an operator."""
