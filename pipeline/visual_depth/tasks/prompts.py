"""How a sample is put to the model."""

from string import ascii_uppercase

from visual_depth.spec.names import SECTIONS, Form
from visual_depth.tasks.sample import Sample

FORMS: dict[str, tuple[Form, ...]] = {
    "caption": ("caption",),
    "short": ("short",),
    "choice": ("letter", "index_answer"),
}
INSTRUCTIONS: dict[Form, str] = {
    "caption": "Describe the image in one line.",
    "short": "Answer with a single word or number.",
    "letter": "Answer with the letter.",
    "index_answer": "Answer with the option's letter in brackets, followed by its text.",
    # It shows no empty pair of tags, which a small model would copy.
    "chain": (
        "Answer in four parts, and close each with its end tag. After <SUMMARY>, say how you will solve the problem. "
        "After <CAPTION>, describe the image. After <REASONING>, reason step by step. "
        "After <CONCLUSION>, give the letter of the right option."
    ),
}
# Without such a start, a model's next token is seldom a letter at all.
REPLY_STARTS: dict[Form, str] = {"letter": "Answer:"}
CONCLUSION_TOKENS = 8


def prompt_for(sample: Sample, form: Form, own_prompt: str | None) -> str:
    """`own_prompt` replaces the instruction, except in a choice form, whose instruction scoring relies on."""
    if form in ("caption", "short"):
        lines = [sample.question, own_prompt or INSTRUCTIONS[form]]
    else:
        label = "({}) {}" if form == "index_answer" else "{}. {}"
        options = map(label.format, ascii_uppercase, sample.choices)
        lines = [sample.question, "Choices:", *options, own_prompt or "", INSTRUCTIONS[form]]
    return "\n".join(filter(None, lines))


def chain_sections(section_tokens: int) -> list[tuple[str, str, int]]:
    """Each section's forced opening, its closing tag and its token budget."""
    *prose, conclusion = (name.upper() for name in SECTIONS)
    return [
        *((f" <{tag}>", f"</{tag}>", section_tokens) for tag in prose),
        (f" <{conclusion}> {REPLY_STARTS['letter']}", f"</{conclusion}>", CONCLUSION_TOKENS),
    ]


def written_form(task: str) -> Form:
    """The task's form in which the model writes its reply out: the one to train on and to sample."""
    return FORMS[task][-1]
