# The study of "Do Vision Language Models Need to Process Image Tokens?" (arXiv 2604.09425).
#   visual-depth init paper.yaml --paper      # writes a copy of this file
#   visual-depth plan --config paper.yaml
#   visual-depth run --config paper.yaml --profile slurm
# Sizes are stated so that a plan or a dry run downloads nothing. The sample limits are ours, not the paper's.

results: results/paper
shard_size: 128

models:
  - {name: llava-1.5-7b, source: llava-hf/llava-1.5-7b-hf, layers: 32, width: 4096, billions: 7.1}
  - name: llava-1.5-13b
    source: llava-hf/llava-1.5-13b-hf
    layers: 40
    width: 5120
    billions: 13.4
    stages: &first_three [geometry, substitution, truncation]
  - name: qwen2.5-vl-7b
    source: Qwen/Qwen2.5-VL-7B-Instruct
    layers: 28
    width: 3584
    billions: 8.3
    processor: &qwen {size: {shortest_edge: 3136, longest_edge: 451584}}  # pixels: at most 576 tokens, as LLaVA
  - {name: qwen2.5-vl-3b, source: Qwen/Qwen2.5-VL-3B-Instruct, layers: 36, width: 2048, billions: 3.8, processor: *qwen, stages: *first_three}
  - {name: qwen2.5-vl-32b, source: Qwen/Qwen2.5-VL-32B-Instruct, layers: 64, width: 5120, billions: 33.5, processor: *qwen, stages: *first_three}
  - {name: qwen2.5-vl-72b, source: Qwen/Qwen2.5-VL-72B-Instruct, layers: 80, width: 8192, billions: 73.4, processor: *qwen, stages: *first_three}
  - name: internvl3-8b
    source: OpenGVLab/InternVL3-8B-hf
    layers: 28
    width: 3584
    billions: 7.9
    processor: &internvl {max_patches: 2}  # at most two tiles and a thumbnail
    image_tokens: 768
    stages: *first_three
  - {name: internvl3-14b, source: OpenGVLab/InternVL3-14B-hf, layers: 48, width: 5120, billions: 15.1, processor: *internvl, image_tokens: 768, stages: *first_three}
  - {name: internvl3-38b, source: OpenGVLab/InternVL3-38B-hf, layers: 64, width: 5120, billions: 38.4, processor: *internvl, image_tokens: 768, stages: *first_three}

datasets:
  - name: blink-caption
    format: blink
    task: caption
    max_new_tokens: 32
    size: 1901
    stages: *first_three
    stage_limits: &blink_limits {geometry: 256, substitution: 64}
  - {name: blink-question, format: blink, size: 1901, stages: *first_three, stage_limits: *blink_limits}
  - name: chartqa
    format: chartqa
    limit: 1000
    train_limit: 4000
    stages: &recovering [recovery, decoding, cost]
    stage_limits: {decoding: 256}
  - {name: flickr8k, format: flickr8k, max_new_tokens: 32, limit: 1000, train_limit: 4000, stages: *recovering, stage_limits: {decoding: 256}}
  - {name: m3cot, format: m3cot, limit: 512, stages: [reasoning]}

geometry: {keep_activations: false}
substitution: {step: 2}
reasoning: {section_tokens: 128}
