# Snakemake reads this profile on every run, and it wins over the one given with --profile.
__use_yte__: true
__definitions__:
  - import argparse, os
  - parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
  - parser.add_argument("--profile", default=os.environ.get("SNAKEMAKE_PROFILE", "none"))
  - parser.add_argument("--executor", "-e", default="local")
  - parser.add_argument("--jobs", "-j")
  - given = parser.parse_known_args()[0]

# On a cluster, `cores` would cap every job's threads at the login node's count.
?if given.profile == "none" and given.executor == "local" and given.jobs is None:
  cores: all

# Snakemake's lock is of the working folder, and outlives a killed run. Ours is of the results, and does not.
nolock: true
rerun-incomplete: true
# Stored footers decide what is outdated, so Snakemake's own records of params and code must not.
rerun-triggers: [mtime]
scheduler: greedy
# A rule only hands its job to a worker process, which needs no second Snakemake.
force-use-threads: true
quiet: [host]
