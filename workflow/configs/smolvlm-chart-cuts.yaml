# The paper's experiments on ChartQA, with enough tiles to read a chart. Its results are not published yet.
#   visual-depth run --config workflow/configs/smolvlm-chart-cuts.yaml

results: results/smolvlm-chart-cuts

models:
  - name: smolvlm-256m
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    dtype: bfloat16
    processor: &five_tiles {size: {longest_edge: 1024}}
  - name: smolvlm-500m
    source: HuggingFaceTB/SmolVLM-500M-Instruct
    dtype: bfloat16
    processor: *five_tiles

datasets:
  - name: chartqa
    format: chartqa
    source: data/chartqa
    limit: 450  # about 400 charts
    train_limit: 250  # held back from the test split, on other charts
    max_new_tokens: 16
    stages: [geometry, truncation, recovery]
    stage_limits: {geometry: 50}

geometry: {keep_activations: false}
truncation: {cuts: [0, "20%", "40%", "50%", "60%", "70%", "75%", "80%", "90%"]}
# These are the settings of smolvlm-distillation.yaml, so that charts and captions can be compared.
recovery: {cuts: ["50%", "60%", "70%", "80%"], loss: kl, learning_rate: 0.001, epochs: 2}
