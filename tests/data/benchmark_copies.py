"""Small made-up copies of ten benchmarks, with the Hub's columns and folders, and replies to score on them."""

from random import Random

from data.sample_files import png, write_parquet

WORDS = ("red", "two", "2", "dog's", "the t-shirt", "1,000", "dont", "New York")
CATEGORIES = {"math": ("geometry", "statistical reasoning"), "coarse perception": ("image emotion",)}


def image(number):
    return {"bytes": png(number), "path": None}


def _gqa(n, random):
    return {"id": str(n), "imageId": f"n{n // 3}", "question": f"What is {n}?", "answer": random.choice(WORDS)}


def _pope(n, random):
    asked = {"question_id": str(n), "question": f"Is there a {n}? ", "answer": random.choice(("yes", "no"))}
    return asked | {"image": image(n // 2), "category": ("adversarial", "popular", "random")[n % 3]}


def _mme(n, random):
    pair = n // 2
    return {
        "question_id": f"{pair % 5}.png",  # Its ids are unique only within a category.
        "category": ("color", "count", "code_reasoning")[pair // 5],
        "image": image(pair),
        "question": f"Is it {n}? Please answer yes or no.",
        "answer": ("Yes", "No")[n % 2],
    }


def _textvqa(n, random):
    asked = {"question_id": n, "question": f"what does SIGN {n} say?", "ocr_tokens": ["x"]}
    return asked | {"image": image(n), "answers": random.choices(WORDS[n % 4 :], k=10)}


def _vqav2(n, random):
    answers = [{"answer": random.choice(WORDS[n % 4 :]), "answer_id": each} for each in range(10)]
    return {"question_id": n, "question": f"What is {n}?", "image": image(n // 2), "answers": answers}


def _docvqa(n, random):
    return {"questionId": str(n), "question": f"Who is {n}?", "image": image(n), "answers": random.sample(WORDS, 2)}


def _scienceqa(n, random):
    asked = {"question": f"Which is {n}?", "hint": "Look." * (n % 2), "choices": random.sample(WORDS, 3)}
    return asked | {"image": image(n), "answer": random.randrange(3)}


def _mmbench(n, random):
    turn, question = divmod(n, 9)  # Six questions have three rotations, and three have two.
    options = ["cat", "dog", "hen"][: 3 if question < 6 else 2]
    rotated = options[turn:] + options[:turn]
    return {
        "index": question + turn * 1_000_000,
        "question": f"Which is {question}?",
        "hint": ("nan", "Look.")[question % 2],
        **dict(zip("ABCD", [*rotated, "nan", "nan"], strict=False)),
        "answer": "ABC"[rotated.index("dog")],
        **dict.fromkeys(("category", "L2-category", "source", "split"), "dev"),
        "image": image(question),
    }


def _mmstar(n, random):
    category = random.choice(list(CATEGORIES))
    asked = {"index": n, "question": f"Which is {n}?\nOptions: A: x, B: y", "answer": random.choice("AB")}
    return asked | {"image": png(n), "category": category, "l2_category": random.choice(CATEGORIES[category])}


def _ocrbench(n, random):
    asked = {"question": f"Read {n}.", "answer": random.sample(WORDS, 2), "dataset": ("HME100k", "IIIT5K")[n % 2]}
    return asked | {"image": image(n), "question_type": "Regular Text Recognition"}


# Each benchmark's file, and how to make its rows.
COPIES = {
    "gqa": ("testdev_balanced_instructions/testdev-00000-of-00001.parquet", _gqa),
    "pope": ("data/test-00000-of-00001.parquet", _pope),
    "mme": ("data/test-00000-of-00001.parquet", _mme),
    "textvqa_val": ("data/validation-00000-of-00001.parquet", _textvqa),
    "vqav2_val": ("data/validation-00000-of-00001.parquet", _vqav2),
    "docvqa_val": ("DocVQA/validation-00000-of-00001.parquet", _docvqa),
    "scienceqa_img": ("ScienceQA-IMG/test-00000-of-00001.parquet", _scienceqa),
    "mmbench_en_dev": ("en/dev-00000-of-00001.parquet", _mmbench),
    "mmstar": ("mmstar.parquet", _mmstar),
    "ocrbench": ("data/test-00000-of-00001.parquet", _ocrbench),
}
GQA_IMAGES = "testdev_balanced_images/testdev-00000-of-00001.parquet"
ROWS = 24


def write_copy(name, folder):
    file, row = COPIES[name]
    random = Random(name)
    write_parquet(folder / file, [row(n, random) for n in range(ROWS)])
    if name == "gqa":
        write_parquet(folder / GQA_IMAGES, [{"id": f"n{n}", "image": image(n)} for n in range(ROWS // 3)])
    return folder


def reply(truth, random):
    """Mostly right, in spellings that the benchmarks' rules treat differently."""
    said = random.choice(truth) if random.random() < 0.8 else random.choice(("yes", "no", "A", "B", "dog", ""))
    return random.choice(("{}",) * 5 + ("{}.", "The answer is {}", "{}s", "({})")).format(
        random.choice((said, said.title()))
    )
