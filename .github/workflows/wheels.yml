name: Wheels

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  wheels:
    runs-on: ubuntu-24.04
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      - name: Check the tag
        run: grep -F "project(mplan VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      # LibTorch is installed twice, for the build and for the trial.
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # Its compiler and libraries are for glibc 2.28.
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          environment-file: scripts/requirements/conda.txt
          create-args: --channel conda-forge
      - name: Build
        env:
          # Under CI, the scripts would build for Hopper alone.
          CUDAARCHS: 80-real;90;100-real
        run: scripts/package dist
      - name: Try them
        run: |
          /usr/bin/python3 -m venv "$RUNNER_TEMP/trial"
          "$RUNNER_TEMP/trial/bin/pip" install --no-cache-dir dist/mplan-*-manylinux_2_28_x86_64.whl
          "$RUNNER_TEMP/trial/bin/mrun" --version | grep "architectures 80-real, 90, 100-real"
          /usr/bin/python3 -m venv "$RUNNER_TEMP/small"
          "$RUNNER_TEMP/small/bin/pip" install dist/mplan_compiler-*-manylinux_2_28_x86_64.whl
          "$RUNNER_TEMP/small/bin/mplan" check llama2-70b
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file docs/changelog.md dist/*.whl
