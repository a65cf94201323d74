# Which saving SmolVLM-256M can afford on captions, at a size for one CPU core.
#   visual-depth run --config workflow/configs/smolvlm-methods.yaml
# docs/study.md has the results.

results: results/smolvlm-methods

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    processor: {size: {longest_edge: 1024}}  # four tiles and an overview
    image_tokens: 320

datasets:
  - name: flickr8k
    format: flickr8k
    source: jxie/flickr8k
    limit: 48
    max_new_tokens: 24
    stages: [methods]

methods:
  - {use: Resolution, scale: [0.5, 0.25]}
  - {use: Then, first: {use: Resolution, scale: 0.5}, second: {use: FastV, share: 0.5}}

recommendation: {retain: 0.8}
