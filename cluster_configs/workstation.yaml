# Worker processes on this machine:  scalable-fa fit ... --cluster workstation.yaml
# `--cluster local` is this file with nothing changed. Every port is on loopback, and the scheduler and the
# workers admit only holders of a TLS certificate that is made for the run.
#
# The format is that of Dask's config: any `distributed` setting may go here. A misspelt key is an error.

scalable_fa:
  cluster:
    workers: null  # by default one for each core, as long as each gets 1 GiB
    threads: 1     # Zarr decodes through one thread in each process, so processes scale better than threads
    memory: null   # of each worker, such as 4GiB; by default an equal share. A fit plans for 60% of it
  # Workers need no lifetime here: they end with the command.

# Workers spill here. Choose a fast disk, and not a folder that is held in memory.
# temporary-directory: /path/to/scratch

distributed:
  nanny:
    # Each task already has a core. A BLAS pool in each worker would only fight the others.
    pre-spawn-environ:
      OMP_NUM_THREADS: 1
      OPENBLAS_NUM_THREADS: 1
      MKL_NUM_THREADS: 1
