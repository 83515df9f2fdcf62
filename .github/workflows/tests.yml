name: tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@v7
      - id: list
        name: List the sessions of each package
        run: |
          ./nox --json -l -s lint docs browser matrix newest_python api on_oldest_common released_vendor > sessions.json
          echo "sessions=$(jq -c '[.[].session]' sessions.json)" >> "$GITHUB_OUTPUT"

  session:
    needs: plan
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.plan.outputs.sessions) }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - run: ./nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}

  changed:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - run: ./nox -s tests -- --changed "$BASE"
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
