# For Zensical: make docs
site_name: Sparkloom
site_description: Fine-tune and run Hugging Face models on a shared Spark cluster.
# scripts/site_pages.py fills it from docs/.
docs_dir: build/docs
site_dir: build/site
strict: true
# So that the pages also open from a folder.
use_directory_urls: false

theme:
  # Nothing is fetched from another site.
  font: false
  icon:
    logo: material/view-grid-plus
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  # Also at dots and underscores, so that "epochs" finds TrainOptions.epochs.
  - search: {separator: '[\s\-_.,:()=`"]+'}
  - literate-nav
  - mkdocstrings:
      handlers:
        python:
          paths: [client, protos]
          options:
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
