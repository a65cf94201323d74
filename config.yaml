# The demo study. Your own file needs only the keys that it changes; its `models` and `datasets` replace these,
# and it takes no other key from here. docs/config.md lists every key.

results: results
seed: 0

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct  # a Hub id or a local folder
    processor: {do_image_splitting: false}       # one tile per image, which suits a CPU
    image_tokens: 64                             # only the plan and the progress bar read this
  - name: smolvlm-256m-whole                     # the same at its own resolution, for the search
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    image_tokens: 320
    stages: [methods]

datasets:
  - name: photos
    format: demo          # or folder, table, blink, chartqa, flickr8k, m3cot, with a `source`
    task: caption         # caption, short or choice
    limit: 7              # evaluation samples
    train_limit: 6        # distillation samples; without them, no recovery or decoding
    max_new_tokens: 24
    stage_limits: {substitution: 2, decoding: 3}
  - name: charts
    format: demo
    task: short
    limit: 8
    train_limit: 4
    max_new_tokens: 8
    stage_limits: {substitution: 2, decoding: 3}
  - name: shapes
    format: demo
    task: choice
    limit: 4
    max_new_tokens: 8
    stages: [geometry, truncation, reasoning]
    stage_limits: {reasoning: 3}
  - name: labels
    format: demo
    task: short
    subsets: [labels]
    limit: 24             # the most that the search may use
    stages: [methods]

# Other ways to spend less on an image; `auto` is all of them. Your own file runs none unless it has this key.
methods:
  - {use: KeepRandom, share: 0.5}
  - {use: FastV, share: 0.5}
  - {use: Resolution, scale: [0.25, 0.125]}
# They race until one is confirmed. Without this key, every setting answers every sample.
search: {models: [smolvlm-256m-whole], datasets: [labels]}
# The share of the unchanged model's quality to keep. The default is 0.95, which takes four times the images.
recommendation: {retain: 0.8}

# The rest are the defaults.
geometry: {keep_activations: true}       # false: each shard is deleted once it is measured
truncation: {cuts: all}                  # or layers and shares of depth, such as [12, "50%"]
substitution: {step: 4}                  # 1 is the whole grid
recovery: {cuts: ["25%", "50%", "75%"]}  # one adapter each; decoding and cost use these cuts too
reasoning: {cuts: ["25%", "50%", "75%"]}
