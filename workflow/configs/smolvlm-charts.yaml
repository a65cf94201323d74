# A search on ChartQA's charts at SmolVLM-256M's own resolution. docs/study.md has the results, and says how to go on with it.
# This is what `init` writes, with a limit on time in place of its limit of 1,000 questions, and with the dtype that `auto` came to.
#   visual-depth run --config workflow/configs/smolvlm-charts.yaml

results: results/smolvlm-charts

models: [{name: smolvlm-256m-instruct, source: HuggingFaceTB/SmolVLM-256M-Instruct, dtype: bfloat16}]
datasets:
  - name: chartqa
    format: chartqa
    source: data/chartqa
    stages: [methods]
search: {minutes: 225}
recommendation: {retain: 0.95}
