site_name: devctx
site_dir: build/site
strict: true
theme:
  name: readthedocs
hooks:
  - scripts/site_pages.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_options:
              warn_missing_types: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - guide.md
  - blocks.md
  - exchange.md
  - sharing.md
  - gradients.md
  - tools.md
  - recipes.md
  - troubleshooting.md
  - limits.md
  - performance.md
  - Overview of the API: api.md
  - reference.md
  - authors.md
  - plugins.md
  - internals.md
  - contributing.md
  - changelog.md
