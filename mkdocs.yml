site_name: oversquash-ext
site_description: Fully-adjacent graph layers and fast aggregation kernels for PyTorch
use_directory_urls: false # So that site/index.html also opens without a server.
hooks: [scripts/mkdocs_hooks.py]
watch: [README.md, CONTRIBUTING.md, ARCHITECTURE.md, CHANGELOG.md, oversquash_ext]

nav:
  - Home: README.md
  - docs/install.md
  - Your model:
      - docs/add-fa.md
      - docs/placement.md
      - docs/your-own-layer.md
      - docs/accelerate.md
      - docs/torch-scatter.md
      - docs/deploy.md
  - Your data:
      - docs/diagnose.md
      - docs/compare.md
  - The paper:
      - docs/experiments.md
      - docs/results.md
  - Reference:
      - docs/api.md
      - docs/performance.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - ARCHITECTURE.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Or each page would fetch them from Google.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # As GitHub's.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # Reads the source, so the site needs neither torch nor a build.
            docstring_style: google
            docstring_options: { returns_multiple_items: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^(extra_repr|reset_parameters|train)$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_source: false
