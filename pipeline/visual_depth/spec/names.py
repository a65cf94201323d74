"""The study's vocabulary."""

from typing import Literal, get_args

Stage = Literal["geometry", "substitution", "truncation", "recovery", "decoding", "cost", "reasoning"]
Task = Literal["caption", "short", "choice"]
Format = Literal["demo", "folder", "table", "blink", "chartqa", "flickr8k", "m3cot"]
Split = Literal["evaluation", "training"]
# How a sample is put to the model. A choice question has three forms; the other tasks have one.
Form = Literal["caption", "short", "letter", "index_answer", "chain"]

STAGES: tuple[Stage, ...] = get_args(Stage)
STRATEGIES = ("greedy", "beam", "nucleus", "top_k", "temperature")
SECTIONS = ("summary", "caption", "reasoning", "conclusion")
MODALITIES = ("image", "text", "text_without_sink")
# Stands for the dataset in the recommendation's rows that serve every dataset.
ALL_TASKS = "all tasks"

MAIN_METRIC = {"caption": "semantic_similarity", "short": "exact_match", "choice": "choice_match"}
GEOMETRY_METRICS = (
    "entropy",
    "effective_rank",
    "entropy_unit",
    "effective_rank_unit",
    "entropy_normalized",
    "intrinsic_dimension",
    "curvature",
    "token_curvature",
)
# Scored against base and against the truth.
MATCH_METRICS = (
    "choice_match",
    "index_answer_match",
    "exact_match",
    "relaxed_accuracy",
    "semantic_similarity",
    "bleu",
    "rouge1",
    "rouge2",
    "rougeL",
)
# Need no truth; tables list them as against base.
OUTPUT_METRICS = ("first_token_kl", "letter_mass", "unparsed_rate")
