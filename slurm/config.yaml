# snakemake --profile slurm all
# Your site's settings go here. docs/clusters.md explains each.

# submitit-partition: cpu        # without it, the cluster's default partition
# submitit-gpu-partition: gpu    # for jobs that ask for a GPU

# max-threads: 2                 # the most that any job asks for: CPUs,
# resources:
#   mem_mb: 30000                # memory
#   runtime: 240                 # and minutes

default-resources:               # for every job whose rule does not set them
  runtime: 60                    # minutes
  # slurm_account: my-lab
  # qos: normal
  # slurm_extra: "'--mail-type=FAIL --exclude=node07'"

# set-resources:                 # per rule; wins over the rule and the model's entry
#   distil:
#     slurm_partition: long
#     runtime: 1440
#     constraint: a100

jobs: 100                        # queued or running at once
seconds-between-status-checks: 30
submitit-submissions-per-minute: 60

executor: submitit
retries: 2                       # each with more memory
keep-going: true
latency-wait: 60                 # seconds for an output to show on a shared file system
rerun-incomplete: true
