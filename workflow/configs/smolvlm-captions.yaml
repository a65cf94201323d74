# How far SmolVLM-256M's resolution can be lowered for captions. docs/study.md has the results.
#   visual-depth run --config workflow/configs/smolvlm-captions.yaml

results: results/smolvlm-captions

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    image_tokens: 832

datasets:
  - name: flickr8k
    format: flickr8k
    limit: 60
    max_new_tokens: 48
    stages: [methods]

search: {}
methods:
  - {use: Resolution, scale: [0.5, 0.25, 0.125]}
recommendation: {retain: 0.8}
cost: {timed_samples: 5}
