# Workers as PBS jobs:  scalable-fa fit ... --cluster pbs.yaml --checkpoint DIR
# The command holds the scheduler, so run it where the compute nodes can reach it. They must see the same Python,
# input and output. It needs the hpc extra.
#
# The format is that of Dask's config and dask-jobqueue. A misspelt key is an error.

scalable_fa:
  cluster:
    jobs: 4             # kept at this number: one that ends is replaced, and all are cancelled at the end
  wait_timeout: 2 hours # with no worker at all, at the start or later, before giving up

jobqueue:
  pbs:
    name: scalable-fa
    queue: null         # null is the default one
    account: null

    # Of one job. Small jobs start soonest, and a pass sends little between workers: add jobs rather than cores.
    cores: 2
    processes: 2        # one thread each: Zarr decodes through one thread in each process
    memory: 6GiB        # a fit plans for 60% of each process's part; `scalable-fa plan` says what it needs
    resource-spec: null # null is select=1:ncpus=CORES:mem=MEMORY. Torque needs, say, nodes=1:ppn=2,mem=6gb

    # Workers hand over what they hold and leave before PBS kills them. Keep lifetime + stagger below walltime.
    walltime: "01:00:00"
    worker-extra-args: [--lifetime, 54m, --lifetime-stagger, 4m, --no-dashboard]
    death-timeout: 60   # seconds after which a worker that finds no scheduler gives up its job

    interface: null       # such as ib0, if the default route is not the one between the nodes
    local-directory: null # where workers spill; null is the node's $TMPDIR. It is taken as text, not expanded
    log-directory: scalable-fa-logs
    shared-temp-directory: null # holds the run's TLS key, and the nodes must see it; null is the log-directory
    job-extra-directives: [] # such as [-V], which hands your environment, AWS_* included, to the jobs
    job-script-prologue: []  # lines of shell, such as [module load python]

    scheduler-options:
      dashboard_address: "127.0.0.1:0" # the dashboard has no password

distributed:
  scheduler:
    allowed-failures: 10  # a task is blamed for each worker that ends under it, and jobs end for many reasons

  # Each run makes a TLS certificate, and admits no one without it. `require-encryption: false` turns TLS off:
  # then whoever reaches the scheduler's or a worker's port can run code as you.
  # To use a certificate of your own, keep it in a folder that the compute nodes see, and uncomment the lines below.
  #   (umask 077; openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=dask -keyout key.pem -out cert.pem)
  #
  # comm:
  #   require-encryption: true
  #   tls:
  #     ca-file: /path/to/cert.pem
  #     scheduler: {cert: /path/to/cert.pem, key: /path/to/key.pem}
  #     worker: {cert: /path/to/cert.pem, key: /path/to/key.pem}
  #     client: {cert: /path/to/cert.pem, key: /path/to/key.pem}
