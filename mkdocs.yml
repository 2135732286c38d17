# `nox -s docs` builds the site in site/, and `nox -s docs -- serve` shows it while you edit.
site_name: agentkit
site_description: The manual and API reference of agentkit.
strict: true
exclude_docs: hooks/

# There is no `nav` to keep up to date. The last hook builds it from the folders under docs/.
hooks:
  - docs/hooks/api_reference.py
  - docs/hooks/links.py
  - docs/hooks/navigation.py

watch: [agentkit, plugins]

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false # The theme would load its fonts from another host.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # This gives headings the anchors that they have on GitHub, so one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify
        kwds: {case: lower}

plugins:
  - search:
      # Also split at dots and underscores, so that "refresh" finds `Budget.refresh`.
      separator: '[\s\-_.,:()\[\]=]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugins]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
            summary: {functions: true}
