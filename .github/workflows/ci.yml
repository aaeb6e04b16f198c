name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # for scripts/test-floor
      - run: scripts/in-env true
        env: # for this environment only: hollow CUDA's needs the CUDA build
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: .ci/run
