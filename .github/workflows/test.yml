name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15] # macos-15 is Apple silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ runner.os }}
      - name: Offer the runner's Chrome to the page's test
        run: |
          chrome=$(command -v google-chrome || echo "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")
          printf '#!/bin/sh\nexec "%s" "$@"\n' "$chrome" > "$RUNNER_TEMP/chromium"
          chmod +x "$RUNNER_TEMP/chromium"
          echo "$RUNNER_TEMP" >> "$GITHUB_PATH"
      - run: bash .ci/run
