"""The modes that two fields share, for MCA and CCA."""
