name: weekly

on:
  schedule:
    - cron: "0 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  session:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: [install, install_together, install_without_toolchain, fuzz]
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - run: ./nox -s ${{ matrix.session }}
