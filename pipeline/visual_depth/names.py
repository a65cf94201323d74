"""Defines the names of the stages, tasks, formats and metrics that the whole package shares."""

from typing import Literal

StageName = Literal["geometry", "substitution", "truncation", "recovery", "decoding", "cost", "reasoning", "methods"]
Task = Literal["caption", "short", "open", "choice", "benchmark"]
Format = Literal["demo", "folder", "table", "blink", "chartqa", "flickr8k", "m3cot", "lmms-eval"]
Split = Literal["evaluation", "training"]
# How a sample is put to the model. A choice question has three forms; the other tasks have one.
Form = Literal["caption", "short", "open", "letter", "index_answer", "chain", "benchmark"]
Wanted = Literal["coordinates", "transcript"]
# What a column of a user's table can hold.
Role = Literal["image", "id", "hint", "question", "choices", "answer", "caption", "split", "subset"]
Minimise = Literal["latency", "throughput", "flops", "tokens", "money"]
AnswerStyle = Literal["letters", "texts", "indexes_from_0", "indexes_from_1"]

# With these aims, a setting must be timed in order to be named.
TIMED_AIMS = ("latency", "throughput", "flops")
STRATEGIES = ("greedy", "beam", "nucleus", "top_k", "temperature")
SECTIONS = ("summary", "caption", "reasoning", "conclusion")
MODALITIES = ("image", "text", "text_without_sink")
# Stands for the dataset in the recommendation's rows that serve every dataset.
ALL_TASKS = "all tasks"
# Where a setting can run: with nothing of ours, in plain transformers or on a server, or only with our code.
ANY_ENGINE, OUR_RUNTIME = "any engine", "visual-depth"
# The unchanged model, as a control and among settings.
BASE = "base"
# Where a figure for the time saved comes from: timed replies, the timed cuts around it, or its FLOPs or tokens alone.
TIMED, INTERPOLATED, NOT_TIMED = "timed", "interpolated", "not timed"

# The resolution at which a PDF's pages are rendered, unless a dataset states its own.
DPI = 150
# The value of a dataset's `labels` that makes the name of an image's folder its truth.
SUBFOLDERS = "subfolders"
# Among subsets, a field of a document is known by this and its name.
FIELD = "field:"

MAIN_METRIC = {
    "caption": "semantic_similarity",
    "short": "exact_match",
    "open": "semantic_similarity",
    "choice": "choice_match",
    "benchmark": "benchmark_score",
}
GEOMETRY_METRICS = (
    *("entropy", "effective_rank", "entropy_unit", "effective_rank_unit", "entropy_normalized"),
    *("intrinsic_dimension", "curvature", "token_curvature"),
)
CHOICE_METRICS = ("choice_match", "index_answer_match")
SHORT_METRICS = ("exact_match", "answer_match", "relaxed_accuracy", "vqa_accuracy", "anls", "yes_no_accuracy")
PROSE_METRICS = ("semantic_similarity", "bleu", "rouge1", "rouge2", "rougeL")
DOCUMENT_METRICS = ("json_fields", "edit_similarity", "box_iou")
# Scored against base and against the truth.
MATCH_METRICS = (*CHOICE_METRICS, *SHORT_METRICS, "benchmark_score", *PROSE_METRICS, "cider", *DOCUMENT_METRICS)
# Need no truth; tables list them as against base.
OUTPUT_METRICS = ("first_token_kl", "letter_mass", "unparsed_rate")
BUILT_IN_METRICS = (*MATCH_METRICS, *OUTPUT_METRICS, "precision", "recall", "f1")


# `visual-depth run` replaces itself with Snakemake, and leaves its command line and its config's path here.
COMMAND_VARIABLE, CONFIG_VARIABLE = "VISUAL_DEPTH_COMMAND", "VISUAL_DEPTH_CONFIG"
