"""Dense-CRF inference: the permutohedral lattice, and mean field on it."""
