site_name: Tapeloom
site_description: Train small neural networks on the machine that will use them.
theme:
  name: readthedocs
  highlightjs: true
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - getting-started.md
      - from-pytorch.md
  - Models:
      - layers.md
      - maths.md
      - training.md
      - scan.md
      - recurrent.md
      - streaming.md
      - parts.md
      - sequence-losses.md
      - checkpoints.md
  - Jobs:
      - estimation.md
      - tables.md
      - forecasting.md
      - text.md
      - finetuning.md
      - reports.md
  - Formats:
      - tape-format.md
      - onnx.md
      - onnx-export.md
      - whole-task.md
      - deploying.md
      - onnx-training.md
      - table-files.md
      - recur.md
  - Speed:
      - performance.md
      - mpi.md
      - gpu.md
  - Plugins:
      - plugin-tutorial.md
      - forward-only.md
      - hooks.md
      - stability.md
  - Project:
      - api.md
      - architecture.md
      - contributing.md

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, plugins]
          options:
            extensions: [docs/_reference.py]
            preload_modules: [tapeloom_plugins]
            docstring_options:
              warn_missing_types: false
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
