# Quality against time for the methods that spare the vision tower, on 313 of ChartQA's charts. Its results are not published yet.
#   visual-depth run --config workflow/configs/smolvlm-curves.yaml

results: results/smolvlm-curves

models: [{name: smolvlm-256m-instruct, source: HuggingFaceTB/SmolVLM-256M-Instruct}]
datasets:
  - {name: chartqa, format: chartqa, source: data/chartqa, limit: 340, stages: [methods]}

methods:
  - {use: Resolution, scale: [0.75, 0.5, 0.25]}
  - {use: PixelPrune, merge: [false, true]}
  - {use: ToMe, share: [0.5, 0.25]}
  - {use: Precision, tower: int8}
  - {use: Cascade, first: {use: Resolution, scale: [0.5, 0.25]}, threshold: [0.9, 0.8, 0.6]}
  - {use: Then, first: {use: Resolution, scale: 0.5}, second: [{use: PixelPrune}, {use: ToMe, share: 0.5}]}
