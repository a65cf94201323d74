# The paper's seven experiments at a small size. It is the pilot study of docs/study.md, and the benchmark times a part of it.

results: results/smolvlm-pilot

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    processor: &one_tile {do_image_splitting: false}
  - name: smolvlm-500m
    source: HuggingFaceTB/SmolVLM-500M-Instruct
    processor: *one_tile

datasets:
  - name: flickr8k
    format: flickr8k
    limit: 34
    train_limit: 64
    max_new_tokens: 20
    stage_limits: {geometry: 12, substitution: 20, decoding: 24}
  - name: chartqa
    format: chartqa
    limit: 32
    train_limit: 48
    max_new_tokens: 8
    stages: [geometry, truncation, recovery, decoding, cost]
    stage_limits: {geometry: 12, decoding: 12}
  - name: blink
    format: blink
    subsets: [Jigsaw, Relative_Depth, Spatial_Relation]
    limit: 18
    max_new_tokens: 8
    stages: [geometry, substitution, truncation]
    stage_limits: {geometry: 12, substitution: 6}
  - name: m3cot
    format: m3cot
    limit: 24
    max_new_tokens: 8
    stages: [geometry, substitution, truncation, reasoning]
    stage_limits: {geometry: 12, substitution: 6, reasoning: 20}

geometry: {keep_activations: false}
truncation: {cuts: [0, "20%", "40%", "50%", "60%", "70%", "75%", "80%", "90%"]}
substitution: {step: 8}
recovery: {cuts: ["50%", "75%"]}
decoding: {repeats: 1}
cost: {timed_samples: 2}
reasoning: {cuts: ["50%", "75%"], section_tokens: 24}
