site_name: jaxprof
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^tree_"]
            docstring_options:
              warn_missing_types: false
markdown_extensions:
  - pymdownx.superfences
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Tutorial: index.md
  - Tasks:
      - models.md
      - data.md
      - questions.md
      - hypotheses.md
      - regions.md
      - calibration.md
      - posterior.md
      - networks.md
      - numpyro.md
      - batch.md
      - transforms.md
      - large.md
  - migrating.md
  - status.md
  - reference.md
  - method.md
  - speed.md
