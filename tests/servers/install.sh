#!/usr/bin/env bash
# Installs conda-forge's llama.cpp and Ollama. Later builds of llama.cpp than this one lack the converter, and the two
# cannot share a prefix, since each brings its own ggml.
set -euo pipefail
cd "$(dirname "$0")/../.."
[ -x .llama/bin/llama-server ] || micromamba create --yes --quiet --prefix "$PWD/.llama" --channel conda-forge 'llama.cpp=8646=cpu*'
[ -x .ollama/bin/ollama ] || micromamba create --yes --quiet --prefix "$PWD/.ollama" --channel conda-forge 'ollama=0.24.0=cpu*'
