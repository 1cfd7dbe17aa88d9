site_name: compress
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another site.
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - choosing.md
  - Guides:
      - guides/ollama.md
      - guides/vllm.md
      - guides/mac.md
      - guides/fitting.md
      - guides/checking.md
      - guides/embedder.md
      - guides/fine-tuning.md
      - guides/serving.md
      - guides/several-gpus.md
      - guides/trouble.md
  - Compressing:
      - compressing.md
      - calibration.md
      - schemes.md
      - targets.md
      - entropy.md
      - pruning.md
      - decomposition.md
      - models.md
      - encoders.md
      - scale.md
  - Using the result:
      - checkpoints.md
      - evaluation.md
      - running.md
      - caches.md
      - serving.md
      - gpu.md
      - exporting.md
      - releasing.md
      - performance.md
  - Reference:
      - reference/commands.md
      - reference/recipes.md
      - reference/api.md
      - reference/families.md
  - Developing:
      - extending.md
      - architecture.md
