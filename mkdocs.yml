# `make docs` builds the manual into build/site. A broken link, or a page that is missing from
# `nav`, fails the build.
site_name: inferd
site_description: A resident inference service for embedded Linux
site_dir: build/site
use_directory_urls: false # so that the site opens from the disk
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/typed]
          options:
            docstring_section_style: list
            extensions: [griffe_sphinx] # reads the comments that start with "#:"
            filters: ["!^_", "!^[A-Z]$"] # private names, and type variables
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Starting:
      - Overview: index.md
      - tutorial.md
  - Serving and calling models:
      - models.md
      - client.md
      - c.md
      - gateway.md
      - buffers.md
  - Cameras and microphones:
      - vision.md
      - frames.md
      - gstreamer.md
      - frigate.md
      - keyword-spotting.md
      - assistant.md
  - Writing plugins:
      - plugins.md
      - kinds.md
      - ops.md
  - Running a device:
      - install.md
      - operations.md
      - configuration.md
      - sharing.md
      - updating.md
      - failure.md
  - Using an NPU:
      - ethos-u.md
      - npu.md
  - Finding faults and measuring:
      - profile.md
      - dump.md
      - stress.md
      - performance.md
  - Porting and contributing:
      - aie.md
      - protocol.md
      - design.md
  - Python reference:
      - reference/client.md
      - reference/compat.md
      - reference/errors.md
      - reference/vision.md
      - reference/kws.md
      - reference/plugin.md
      - reference/kinds.md
      - reference/ops.md
      - reference/npu.md
      - reference/dump.md
      - reference/aie.md
