# Every stage on SmolVLM-256M, and geometry and truncation on SmolVLM-500M, at a size for two CPU cores.
#   visual-depth run --config workflow/configs/smolvlm.yaml
# docs/study.md has the results.

results: results/smolvlm
shard_size: 32

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    processor: &one_tile {do_image_splitting: false}
  - name: smolvlm-500m
    source: HuggingFaceTB/SmolVLM-500M-Instruct
    processor: *one_tile
    stages: [geometry, truncation]

datasets:
  - name: flickr8k
    format: flickr8k
    source: jxie/flickr8k
    limit: 34
    train_limit: 122
    max_new_tokens: 24
    stage_limits: {geometry: 16, truncation: 16, substitution: 10, decoding: 10}
  - name: chartqa
    format: chartqa
    source: HuggingFaceM4/ChartQA
    limit: 24
    train_limit: 60
    max_new_tokens: 8
    stages: [geometry, truncation, recovery, decoding, cost]
    stage_limits: {geometry: 16, truncation: 16, decoding: 10}
  - name: blink
    format: blink
    source: BLINK-Benchmark/BLINK
    subsets: [Jigsaw, Relative_Depth, Spatial_Relation]
    limit: 12
    max_new_tokens: 8
    stages: &questions [geometry, substitution, truncation, cost, reasoning]
    stage_limits: {substitution: 6}
  - name: m3cot
    format: m3cot
    source: LightChen2333/M3CoT
    limit: 12
    max_new_tokens: 8
    stages: *questions
    stage_limits: {substitution: 6}

substitution: {step: 6}
recovery: {cuts: [15, 22]}
reasoning: {cuts: [15, 22]}
