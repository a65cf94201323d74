# One cut of smolvlm-distillation.yaml again, on the same photos, to show how much the seed of the training matters.
#   snakemake all --configfile workflow/configs/smolvlm-distillation-seeds.yaml --config seed=2 results=results/smolvlm-distillation-seed-2

seed: 1
results: results/smolvlm-distillation-seed-1

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    dtype: float32
    processor: {do_image_splitting: false}

datasets:
  - name: flickr8k
    format: flickr8k
    source: data/flickr8k
    limit: 409
    train_limit: 483
    prompt: Describe the image in one sentence.
    max_new_tokens: 48
    stages: [recovery]

recovery: {cuts: ["70%"], loss: kl, learning_rate: 0.001, epochs: 2}
