"""Tunes distillation on a validation split of a study's training samples: `python -m benchmarks.tuning CONFIG`.

It needs the outputs of the study's rule `teacher`, and never reads an evaluation sample. The learning rate is constant,
so the score after each epoch is that of a training which stops there.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import torch

from visual_depth.backends.engine.adapters import new_adapter
from visual_depth.backends.engine.training import Distiller
from visual_depth.config.files import load_config
from visual_depth.config.sections import Scoring
from visual_depth.data.prompts import written_form
from visual_depth.methods.cuts import Cut
from visual_depth.methods.registry import adapter_name
from visual_depth.requests import Greedy, Request
from visual_depth.scoring.text import text_scores
from visual_depth.study.study import Study
from visual_depth.study.training import Distil


class Trial(Distil):
    def agreements(self, held_out: int, new_tokens: int) -> Iterator[float]:
        """Yields the similarity to base on the last `held_out` samples, before training and after each epoch."""
        samples = self.drawn_samples
        vlm, trained = self.load(samples[0]), len(samples) - held_out
        targets, batches = self._targets(vlm), self._batches(trained)
        validation = [samples[index] for index in range(trained, len(samples))]
        turns = [self.prompt_format.turn(sample, written_form(self.task, sample)) for sample in validation]

        def agreement() -> float:
            replies = vlm.replies([Request(turn, self.method, Greedy(new_tokens)) for turn in turns])
            pairs = [
                (reply.text, (vlm.text_of(targets[sample.id]),))
                for reply, sample in zip(replies, validation, strict=True)
            ]
            scores = text_scores(pairs, Scoring().embedder)
            return fmean(scores[pair]["semantic_similarity"] for pair in pairs)

        yield agreement()
        torch.manual_seed(self.seed)
        with new_adapter(vlm, self.rank, self.alpha, self.dropout) as adapted:
            distiller = Distiller(vlm.decoder, adapted, self.method, self, self.seed, vlm.budget)
            for step, examples in enumerate(self._examples(vlm, targets, batches), 1):
                distiller.step(examples)
                if step % (len(batches) // self.epochs) == 0:
                    adapted.eval()
                    yield agreement()
                    adapted.train()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("config", type=Path, help="a study, whose first model and dataset are tuned")
    parser.add_argument("--cut", type=int, default=21)
    parser.add_argument("--held-out", type=int, default=83)
    parser.add_argument("--loss", choices=["cross_entropy", "kl"], default="cross_entropy")
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[2e-4, 1e-3, 3e-3])
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    study = Study(load_config(options.config))
    pair = study.pairs[0]
    planned = Trial.plan(study, *pair, adapter_name(Cut(options.cut))) | {"root": study.config.results}
    for rate in options.learning_rates:
        trial = Trial(**planned | {"loss": options.loss, "learning_rate": rate, "epochs": options.epochs})
        for epoch, score in enumerate(trial.agreements(options.held_out, study.datasets[pair.dataset].max_new_tokens)):
            print(f"{options.loss}, learning rate {rate:g}, {epoch} epochs: {score:.3f}", flush=True)


if __name__ == "__main__":
    main()
