# Each step is a make target, so it can be run locally too. The tests that need real scans are skipped here.
version: 2.1

jobs:
  checks:
    docker:
      - image: node:26
    resource_class: large
    environment:
      PYTEST_ADDOPTS: --junitxml=build/results/pytest.xml
      UV_TORCH_BACKEND: cpu
    steps:
      - checkout
      - run: apt-get update && apt-get install -y --no-install-recommends chromium python3-venv
      - create_environment
      - run: make lint docs check-arm64
      - run: make ants torch test
      - store_test_results:
          path: build/results
      - store_artifacts:
          path: build/docs

  container:
    parameters:
      target:
        type: string
    machine:
      image: ubuntu-2404:current
    environment:
      PIP_CONSTRAINT: constraints.txt
    steps:
      - checkout
      - create_environment
      - run: make check-container TARGET=<< parameters.target >>
      - store_artifacts:
          path: build/container/inside/demo

commands:
  create_environment:
    description: Create .venv with the Python of .python-version, which neither executor has
    steps:
      - run: |
          python3 -m venv /tmp/installer
          /tmp/installer/bin/pip install --constraint constraints.txt uv
          /tmp/installer/bin/uv venv --seed .venv

workflows:
  main:
    jobs:
      - checks
      - container:
          requires: [checks]
          matrix:
            parameters:
              target: [default, all-engines]
