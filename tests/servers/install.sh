#!/usr/bin/env bash
# Installs conda-forge's llama.cpp and Ollama into .llama. Later builds of llama.cpp than this one lack the converter.
set -euo pipefail
cd "$(dirname "$0")/../.."
[ -x .llama/bin/llama-server ] && [ -x .llama/bin/ollama ] ||
    micromamba create --yes --quiet --prefix "$PWD/.llama" --channel conda-forge 'llama.cpp=8646=cpu*' 'ollama=0.24.0=cpu*'
