"""What the next run does with the jobs of a Snakemake that died."""

from cluster.toy_study import PATIENCE_SECONDS


def test_unchanged_jobs_are_adopted_and_changed_ones_have_one_writer(study):
    names = ("slow", "quick", "changed", "held")
    targets = [f"{name}.done" for name in names]
    dead = study.start(*targets)
    slow, quick, changed, held = (study.await_submissions(name)[0] for name in names)
    for name in names[:3]:
        study.await_events(name, "started")
    dead.kill()
    study.release("quick")
    study.wait_until(lambda: study.state(quick) == "COMPLETED")
    assert study.run("slow.done", "--unlock") == 0

    study.configure("first", changed="second", slow_minutes=61)
    rerun = study.start(*targets, "--retries=0")
    assert study.await_events("changed", "started", "saved", "resumed") != changed
    assert [study.state(job) for job in (changed, slow, held)] == ["CANCELLED", "RUNNING", "PENDING"]
    study.configure("edited while a job waits")
    study.slurm("scontrol", "release", held)
    study.release(*names)
    assert rerun.wait(PATIENCE_SECONDS) == 0
    assert [study.read(target) for target in targets] == ["first", "first", "second", "first"]
    assert [study.read(f"{name}.job") for name in ("slow", "held")] == [slow, held]
    assert study.events("slow") == study.events("quick") == study.events("held") == ["started", "finished"]
    assert not list(study.folder.glob(".snakemake/submitit/*/active"))


def test_a_waiting_job_keeps_its_place_through_two_deaths_unless_its_input_or_request_changes(study):
    names = ("held_touched", "held_edited", "held_longer", "held_unwanted")
    for name in names:
        (study.folder / f"{name}.input").write_text("one")
    dead = study.start(*(f"{name}.done" for name in names))
    kept, *others = (study.await_submissions(name)[0] for name in names)
    dead.kill()

    (study.folder / "held_touched.input").write_text("one")
    (study.folder / "held_edited.input").write_text("two")
    study.configure("first", held_longer_minutes=61)
    # The one place that --jobs allows must go to the job that is in the queue already.
    dead = study.start(*(f"{name}.done" for name in names[:3]), "--nolock", "--jobs=1", "--no-hooks")
    study.wait_until(lambda: f"Adopted resumable (name=held_touched) as SLURM job {kept}" in study.read("output"))
    assert [study.state(job) for job in others] == ["CANCELLED"] * 3
    dead.kill()

    last = study.start("held_touched.done", "--nolock", "--retries=0")
    study.wait_until(lambda: study.read("output").count("Adopted") == 2)
    assert study.read("output").count("Submitted") == 4
    study.slurm("scancel", kept)
    assert last.wait(PATIENCE_SECONDS) == 1
    assert f"job {kept}, resumable (name=held_touched), ended as CANCELLED" in study.read("output")


def test_a_local_rerun_ends_a_dead_controllers_jobs(study):
    dead = study.start("a.done")
    study.await_events("a", "started")
    dead.kill()
    study.start("a.done", "--nolock", slurm=False)
    assert study.await_events("a", "started", "saved", "resumed") == "local"
