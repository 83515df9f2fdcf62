site_name: lowerkit
theme: readthedocs
hooks: [tools/mkdocs_hooks.py]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - install.md
  - Vendors: [qnn.md, arm.md, cadence.md]
  - Interfaces: [prepare.md, lower.md, command-line.md, accuracy.md, report.md]
  - Reference: [rules.md, contractions-and-distances.md, benchmarks.md, limits.md]
  - Development: [writing-a-rule.md, adding-a-vendor.md, testing.md, releasing.md]
