"""Downloads a model once, and pins the revision that every later job loads."""

from visual_depth.families.checkpoint import base_of, local_folder, locate, read_config
from visual_depth.spec.jobs import Download
from visual_depth.store.job import Job


def run(job: Job[Download]) -> None:
    settings = job.settings
    checkpoint = locate(settings.source, settings.revision)
    folder = checkpoint.adapter or checkpoint.weights
    if local_folder(settings.source):
        pinned = {"source": str(folder.resolve()), "revision": None, "fingerprint": settings.fingerprint}
    else:
        pinned = {"source": settings.source, "revision": folder.name}
    if (base := base_of(folder)) and not local_folder(base.source):
        pinned["base_revision"] = checkpoint.weights.name
    family = read_config(str(checkpoint.weights), None)["model_type"]
    row = {"model": settings.model, **pinned, "family": family, "layers": settings.layers}
    job.write(job.output(), "model", [[row]], models={settings.model: pinned})
