name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Two CUDA builds of torch, at about 6 GB each, are installed at a time.
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
