# Snakemake reads this by itself, beside any other profile.
rerun-incomplete: true
# The Snakefile locks the results folder instead, in a way that a killed run does not leave behind.
nolock: true
# The default scheduler solves an integer program whenever a job ends, which shards do not repay.
scheduler: greedy
# A rule's `run` only waits for a worker process, so it needs no Snakemake of its own.
force-use-threads: true
