"""Downloads a model once, and pins the revision that every later job loads."""

from visual_depth.families.checkpoint import fetch, local_folder, read_config
from visual_depth.stages.job import Job


def run(job: Job) -> None:
    name, source, revision = (job.settings[key] for key in ("model", "source", "revision"))
    folder = fetch(source, revision)
    if local_folder(source):
        pinned = {
            "source": str(folder.resolve()),
            "revision": None,
            "fingerprint": job.settings["fingerprint"],
        }
    else:
        pinned = {"source": source, "revision": folder.name}
    family = read_config(str(folder), None)["model_type"]
    row = {"model": name, **pinned, "family": family, "layers": job.settings["layers"]}
    job.write(job.outputs[0], "model", [[row]], models={name: pinned})
