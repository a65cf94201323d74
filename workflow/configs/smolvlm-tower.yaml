# The methods that spare the vision tower, and cascades, against a lower resolution. docs/study.md has the results.
#   visual-depth run --config workflow/configs/smolvlm-tower.yaml

results: results/smolvlm-tower
shard_size: 4

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    image_tokens: 832

datasets:
  - {name: chartqa, format: chartqa, limit: 32, stages: [methods]}

methods:
  - {use: Resolution, scale: [0.75, 0.5, 0.25]}
  - {use: PixelPrune, merge: [false, true]}
  - {use: ToMe, share: 0.25}
  - use: Cascade
    first: [{use: Resolution, scale: [0.5, 0.25]}, {use: PixelPrune, merge: true}]
    threshold: [0.9, 0.8, 0.7, 0.6, 0.5]

cost: {timed_samples: 5}
