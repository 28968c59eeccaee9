# Puts uwt-d2's `snakemake` launcher first, for as long as this environment is active.
export PATH="$CONDA_PREFIX/libexec/uwt-d2:$PATH"
