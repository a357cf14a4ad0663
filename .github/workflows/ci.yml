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
      # For the versions of Postgres that the runner lacks.
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/setup-java@v4
        with: {distribution: temurin, java-version: "17"}
      - run: .ci/run
  image:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: docker build --tag walpost . && docker run --rm walpost --version
