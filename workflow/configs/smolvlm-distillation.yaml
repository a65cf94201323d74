# Distillation of SmolVLM's captions, on all the photos at hand. docs/study.md has the results.
#   visual-depth run --config workflow/configs/smolvlm-distillation.yaml

results: results/smolvlm-distillation

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    dtype: float32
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
    train_limit: 483
    # Under the default prompt, three in ten of the 256M model's captions grow into a paragraph.
    prompt: Describe the image in one sentence.
    max_new_tokens: 48
    stages: [recovery, decoding, cost]
    stage_limits: {decoding: 210, cost: 100}

# `python -m benchmarks.tuning` chose the loss, the learning rate and the epochs, for the 256M model, on a part of the training photos.
recovery: {cuts: ["50%", "60%", "70%", "80%"], loss: kl, learning_rate: 0.001, epochs: 2}
decoding: {repeats: 1}
cost: {timed_samples: 2}
