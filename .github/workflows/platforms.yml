name: Platforms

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
  wheel:
    name: ${{ matrix.runner }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        # A wheel's kernels suit one release of Python.
        python: ["3.11", "3.12", "3.13", "3.14"]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Build the wheel
        run: python -m pip wheel --no-deps --wheel-dir dist .
      - name: Install it, and run the example
        run: |
          python -m pip install dist/*.whl
          python -P -m thunkline.example
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}-${{ matrix.python }}
          path: dist/*.whl
      - name: Install OpenMP, which LightGBM and XGBoost need
        if: matrix.python == '3.12' && runner.os == 'macOS'
        run: brew install libomp
      - name: Test the wheel
        if: matrix.python == '3.12'
        run: |
          python -m pip install "$(echo dist/*.whl)[dev]"
          pytest tests --confcutdir=tests --numprocesses=auto --dist=worksteal -m "not slow"
