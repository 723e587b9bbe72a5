# Zensical's settings. build.py adds the navigation, from the README's table of pages.
site_name: nnrnn
site_description: A NumPy autograd engine for recurrent networks

theme:
  font: false
  features: [navigation.footer, content.code.copy]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            inherited_members: [__init__, forward]
            merge_init_into_class: true
            separate_signature: true
            line_length: 70
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_"]

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - attr_list
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - mathml:MathML

extra_css: [assets/style.css]
extra_javascript: [assets/formulas.js]
