site_name: Thunkline
site_description: Runs NumPy code and ONNX models as one native call
site_dir: build/site
# So that the links work when the site is opened from a folder.
use_directory_urls: false
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/
hooks: [docs/hooks.py]
watch: [CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      primary: teal
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # docs/hooks.py sets `paths`, since a clone's folder may have any name.
          options:
            extensions: [docs/hooks.py:PublicNames]
            docstring_style: numpy
            # The options that a function takes as **keywords are documented one by one.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - Speed up NumPy code: tutorials/numpy.md
      - Serve a model: tutorials/models.md
  - Guides:
      - guides/slow.md
      - guides/wrong.md
      - guides/numba-jax.md
  - Manual:
      - Functions:
          - functions.md
          - Python support: python.md
          - NumPy and SciPy support: numpy.md
          - control.md
          - gradients.md
          - kernels.md
      - Models:
          - onnx.md
          - pytorch.md
          - classical.md
          - ort.md
          - state.md
          - quantization.md
          - values.md
          - operators.md
          - differences.md
      - Running and deploying:
          - serving.md
          - cache.md
          - memory.md
          - debugging.md
          - devices.md
          - platforms.md
          - performance.md
  - Reference:
      - tl: reference/thunkline.md
      - reference/objects.md
      - tl.ops: reference/ops.md
      - tl.errors: reference/errors.md
      - tl.ort: reference/ort.md
      - tl.onnx_backend: reference/onnx_backend.md
      - reference/command.md
  - Internals:
      - architecture.md
      - convolution.md
  - Changelog: changelog.md
