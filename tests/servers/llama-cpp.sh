#!/usr/bin/env bash
# Installs conda-forge's llama.cpp into .llama. Later builds than this one lack the converter.
set -euo pipefail
cd "$(dirname "$0")/../.."
[ -x .llama/bin/llama-server ] || micromamba create --yes --quiet --prefix "$PWD/.llama" --channel conda-forge 'llama.cpp=8646=cpu*'
