# A search on scanned receipts with SmolVLM-500M. Its results are not published yet.
# This is what `init --fields company date address total` writes, with the dataset renamed and the 256M model among the settings.
#   visual-depth run --config workflow/configs/smolvlm-receipts.yaml

results: results/smolvlm-receipts

models: [{name: smolvlm-500m-instruct, source: HuggingFaceTB/SmolVLM-500M-Instruct}]
datasets:
  - name: receipts
    format: table
    source: data/receipts/fields.csv
    fields:
      company: What is the company?
      date: What is the date?
      address: What is the address?
      total: What is the total?
    prompt: Answer with the value alone, as it is written in the document.
    limit: 1000
    stages: [methods]
search: {}
recommendation: {retain: 0.95}
methods: [auto, {use: Model, source: HuggingFaceTB/SmolVLM-256M-Instruct}]
