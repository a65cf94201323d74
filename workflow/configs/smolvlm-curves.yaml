# Quality against time for the methods that spare the vision tower, on 312 of ChartQA's charts. Its results are not published yet.
# ToMe's settings, and the parts of the combinations, are those that did best in the search of smolvlm-charts.yaml.
# The first two commands take up the replies so far, some of which are that search's.
#   cp -r docs/unfinished/smolvlm-curves results/
#   cp -r docs/unfinished/smolvlm-charts/cache results/smolvlm-curves/
#   visual-depth run --config workflow/configs/smolvlm-curves.yaml

results: results/smolvlm-curves
shard_size: 16  # A long last job would leave the other cores idle.

models: [{name: smolvlm-256m-instruct, source: HuggingFaceTB/SmolVLM-256M-Instruct, dtype: bfloat16}]
datasets:
  - {name: chartqa, format: chartqa, source: data/chartqa, limit: 340, stages: [methods]}

methods:
  - {use: Resolution, scale: [0.75, 0.5, 0.25]}
  - {use: PixelPrune, merge: [false, true]}
  - {use: ToMe, share: 0.25}
  - &merging {use: ToMe, threshold: 0.95}
  - &int8 {use: Precision, tower: int8}
  - {use: Cascade, first: {use: Resolution, scale: [0.5, 0.25]}, threshold: [0.9, 0.8, 0.6]}
  - &smaller_and_merged {use: Then, first: {use: Resolution, scale: 0.75}, second: *merging}
  - {use: Then, first: *int8, second: *smaller_and_merged}
