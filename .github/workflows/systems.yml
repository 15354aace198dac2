name: Systems

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true

      - name: Install the runtime alone
        run: uv pip install .
      - name: Run and compile a model without torch
        run: python tests/base_install.py

      - name: Install the rest, with the newest CPU build of torch
        run: uv pip install --torch-backend cpu ".[all]" hypothesis pytest
      - name: Train, stream, convert and compile
        run: python -m pytest -q -rs tests/platforms
      - name: Run the demonstration
        run: grukit demo
