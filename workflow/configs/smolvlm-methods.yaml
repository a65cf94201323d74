# Which saving SmolVLM-256M can afford at its own resolution, at a size for two CPU cores.
#   visual-depth run --config workflow/configs/smolvlm-methods.yaml
# docs/study.md has the results.

results: results/smolvlm-methods
shard_size: 8

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    image_tokens: 832

datasets:
  - name: chartqa
    format: chartqa
    limit: 64
    # SmolVLM-256M answers in whole sentences unless the instruction comes before the question.
    template: "Answer the question below in as few words as possible. Write numbers as digits, with no units.\nQuestion: {question}"
    stages: [methods]
  - name: flickr8k
    format: flickr8k
    limit: 48
    stages: [methods]

methods:
  - {use: Resolution, scale: [0.5, 0.25]}
  - {use: FastV, share: [0.5, 0.25]}
  - {use: KeepRandom, share: 0.5}

recommendation:
  retain: 0.8
