# Read by Zensical. `make docs` first copies the pages, and the files that they link to, into `docs_dir` in the
# repository's own layout, so the same relative links work on a Git host and in the site.
site_name: Gatepost
docs_dir: build/docs
site_dir: site
use_directory_urls: false
extra_css: [docs/site.css]

theme:
  font: false # the default fonts load from another host
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  invalid_links: true
  invalid_link_anchors: true

nav:
  - Overview: README.md
  - Getting started:
      - docs/tutorial.md
      - docs/clients.md
      - Migrating: docs/migrating.md
  - Guides:
      - docs/tools.md
      - docs/providers.md
      - docs/elicitation.md
      - docs/notifications.md
      - docs/authentication.md
      - docs/mounting.md
      - docs/gateway.md
      - docs/testing.md
  - Operations:
      - docs/serving.md
      - docs/deployment.md
      - docs/settings.md
  - Reference:
      - docs/reference.md
      - docs/api.md
  - Project:
      - docs/architecture.md
      - docs/benchmarks.md
      - CHANGELOG.md

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - autorefs:
      link_titles: false # a title contains the internal module path
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [scripts/griffe_extension.py]
            filters: ["!^_", "!^gatepost_"]
            heading_level: 3
            inherited_members: false # if true, `members: false` lists every inherited member and ignores `filters`
            line_length: 80
            members_order: source
            merge_init_into_class: true
            overloads_only: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
