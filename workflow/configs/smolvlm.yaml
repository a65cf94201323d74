# The paper's experiments that need no training, on two sizes of SmolVLM. docs/study.md has the results, and the reasons for the sizes.
#   visual-depth run --config workflow/configs/smolvlm.yaml

results: results/smolvlm

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    dtype: bfloat16
    processor: &one_tile {do_image_splitting: false}
  - name: smolvlm-500m
    source: HuggingFaceTB/SmolVLM-500M-Instruct
    dtype: bfloat16
    processor: *one_tile

datasets:
  - name: flickr8k
    format: flickr8k
    source: data/flickr8k
    limit: 409
    # Of four prompts that were tried on 16 training photos, this one made both models' captions end soonest.
    prompt: Provide a one-sentence caption for the provided image.
    max_new_tokens: 48
    stages: [geometry, substitution, truncation]
    stage_limits: &fewer {geometry: 100, substitution: 200}
  - name: blink
    format: blink
    source: data/blink
    subsets: [Jigsaw, Relative_Depth, Spatial_Relation]
    limit: 372
    max_new_tokens: 16
    stages: [geometry, substitution, truncation]
    stage_limits: *fewer
  - name: m3cot
    format: m3cot
    source: data/m3cot
    limit: 300
    max_new_tokens: 16
    stages: [geometry, substitution, truncation, reasoning]
    stage_limits: *fewer

geometry: {keep_activations: false}
truncation: {cuts: [0, "20%", "40%", "50%", "60%", "70%", "75%", "80%", "90%"]}
substitution: {step: 8}
reasoning: {cuts: ["50%", "75%"]}
