site_name: hf-syntax
theme:
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Install: index.md
  - packaged-model.md
  - Tutorial: reading-times.md
  - How to:
      - encoder.md
      - retention.md
      - trl.md
      - language-models.md
      - frozen-set.md
      - pretrained-set.md
      - surprisal.md
      - tables.md
      - parsing.md
      - benchmarks.md
      - glue.md
      - keyphrases.md
      - sweeps.md
      - scaling.md
      - publishing.md
  - Reference: [data.md, scoring.md, measures.md, models.md, api.md, architecture.md]
  - Results: [results.md, downstream-results.md, lm-results.md, speed.md]

markdown_extensions:
  - admonition
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # transformers makes configs dataclasses at run time, so static analysis finds no signature for them.
              warn_unknown_params: false
              warn_missing_types: false
            inherited_members: true
            heading_level: 3
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]
