"""Genotypes as dosages: people by named variants, with the allele that each variant counts."""
