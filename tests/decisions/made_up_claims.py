"""For each claim, made-up results in which it holds or fails."""

from decisions.made_up_study import LAYERS
from visual_depth.names import STRATEGIES
from visual_depth.paper.substitution import substitution_pairs

CUTS = (3, 6, 9)


def image_stabilises(study, holds, text_moves=True):
    curves = {
        "image": lambda layer: 9 if layer == LAYERS else min(layer, 4) + 1 if holds else layer + 1,
        "text_without_sink": lambda layer: layer + 1 if text_moves else 3,
        "text": lambda layer: 0.004 * 2**layer,
    }
    rows = [
        {
            "model": "m",
            "dataset": "d",
            "sample": str(i),
            "image": str(i),
            "modality": modality,
            "layer": layer,
        }
        | {"metric": "entropy", "value": curve(layer) * scale}
        for modality, curve in curves.items()
        for layer in range(LAYERS + 1)
        for i, scale in enumerate(study.near(0.5))
    ]
    study.add("tables/geometry_samples", "geometry_samples", rows)


def substituted(study, modality, level, **columns):
    for source, target in substitution_pairs(LAYERS, 4):
        untouched = modality == "image" and target == LAYERS
        score = 1.0 if untouched else level(target - source)
        study.scores("substitution", "caption", score, modality=modality, source=source, target=target, **columns)


def image_interchangeable(study, holds):
    # With the last state's rows, 0.75 at gap 8 would read as 0.875.
    substituted(study, "image", lambda gap: study.near(0.97 if holds or gap < 8 else 0.75))
    substituted(study, "image", lambda gap: study.near(0.3), control="wrong_donor")


def text_not_interchangeable(study, holds):
    substituted(study, "text", lambda gap: study.near(0.9 - holds * gap / 20))
    substituted(study, "text", lambda gap: study.near(0.9 - gap / 40), control="keep_last")


def stepped(study, task, floor, step, **columns):
    study.base("truncation", task, **columns)
    for cut in range(0, LAYERS, 2):
        study.scores("truncation", task, study.near(floor if cut < step else 0.98), cut=cut, **columns)


def task_dependence(study, holds):
    # The floors differ either way, which must not count as depth.
    stepped(study, "choice", 0.5, 4)
    stepped(study, "caption", 0.1, 8 if holds else 4)
    for cut in (0, 4, 8, LAYERS):
        control = "base" if cut == LAYERS else None
        match = float(cut >= 8)
        study.scores("truncation", "choice", cut=cut, control=control, form="index_answer", index_answer_match=match)


def recovered(study, task, before, after):
    study.base("recovery", task, adapted=False)
    # Images differ far more than the adapter changes them, so only a paired comparison sees it.
    ease = study.rng.uniform(-0.25, 0.25, study.n)
    for adapted, levels in ((False, before), (True, after)):
        study.scores("recovery", task, 0.1, control="style_only", cut=0, adapted=adapted)
        for cut, level in zip(CUTS, levels, strict=True):
            study.scores("recovery", task, study.near(level + ease, 0.01), cut=cut, adapted=adapted)


def recovery(study, holds):
    recovered(study, "caption", [0.5] * 3, [0.54 if holds else 0.5] * 3)


def recovery_grows(study, holds):
    # Where the level grows the gain shrinks, and the reverse.
    before, after = ([0.3, 0.5, 0.7], [0.6, 0.65, 0.7]) if holds else ([0.6, 0.5, 0.4], [0.6] * 3)
    recovered(study, "caption", before, after)


def captions_recover_more(study, holds):
    recovered(study, "caption", [0.4] * 3, [0.7 if holds else 0.45] * 3)
    recovered(study, "short", [0.4] * 3, [0.55] * 3)


def decoding_stabilises(study, holds):
    study.base("decoding", "caption")
    for cut in CUTS:
        for rank, strategy in enumerate(STRATEGIES):
            for adapted in (False, True):
                level = 0.6 - rank * (0.01 if adapted == holds else 0.05)
                study.scores("decoding", "caption", study.near(level), cut=cut, adapted=adapted, strategy=strategy)


def frontier_shift(study, holds):
    # Where it fails the adapters still gain, but a cheaper unadapted cut is as good.
    recovered(study, "caption", [0.5, 0.3, 0.3], [0.6 if holds else 0.48] * 3)
    study.base("cost", "caption")
    study.scores("cost", "caption", 0.9, cut=6, method="fastv")


def reasoning_no_rescue(study, holds, summary=0.9, direct=0.4):
    study.base("reasoning", "choice", truth=0.8, regime="direct", section="answer")
    for cut in CUTS:
        for section, level in {"answer": direct, "conclusion": direct if holds else 0.75}.items():
            study.scores("reasoning", "choice", 0.5, study.near(level), cut=cut, section=section)
        for section, level in {"summary": summary, "caption": 0.4, "reasoning": 0.6}.items():
            study.scores("reasoning", "choice", cut=cut, section=section, semantic_similarity=study.near(level))
