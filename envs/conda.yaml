# From the repository root: conda env create --file envs/conda.yaml
name: visual-depth
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - pip:
      - --requirement requirements.txt
      - --editable ..
