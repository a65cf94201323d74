import subprocess
import time

from cluster.toy_study import BRISK
from tiny_study import SHORT, SHORT_TARGETS, TinyStudy


def test_a_study_requeued_in_mid_training_equals_a_local_one(cluster, unbroken, tiny_folder, tmp_path):
    study = TinyStudy(tmp_path / "my study", tiny_folder("llava"), **SHORT)
    # One thread each, as in the local run; the pretend node claims more cores than there are.
    threads = ["--set-threads", *(f"{rule}=1" for rule in ("truncation", "teacher", "distil", "recovery"))]
    process = study.start(*SHORT_TARGETS, "--profile", "slurm", "--jobs", "2", *BRISK, *threads, env=cluster)
    logs = [study.results / f"logs/distil/tiny/questions/cut-{cut}.log" for cut in (0, 2)]

    def logged():
        return "".join(log.read_text() for log in logs if log.exists())

    while "from step 1 of" not in logged():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.1)
    queue = subprocess.check_output(["squeue", "-h", "-t", "R", "-o", "%i %j %b"], env=cluster, text=True)
    training = [line.split() for line in queue.splitlines() if " distil." in line]
    assert training and all(gres.endswith("gpu:1") for _, _, gres in training)
    subprocess.run(["scontrol", "requeue", *(job for job, _, _ in training)], env=cluster, check=True)

    output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output
    assert logged().count("from step") > logged().count("from step 1 of")
    study.assert_same_results(unbroken)
