# These are CI's own checks, with the releases that CI installs.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: python3 scripts/dev.py lint
        language: system
        types_or: [python, pyi, toml]
        pass_filenames: false
