# Quarto's settings for the site. Paths are those of the repository, with README.md as index.md.
# build_site.py fills in the lists that start with a dollar sign.
project:
  type: website
  render: ["**/*.ipynb", "**/*.md", data_samples/README.md]
  resources: [LICENSE, data_samples/licences/*, nbs/lib/sounds/*]

execute:
  enabled: false

format:
  html:
    theme: cosmo
    from: markdown+lists_without_preceding_blankline  # as JupyterLab reads it
    toc: true
    toc-expand: true
    code-overflow: scroll
    html-math-method: mathml  # needs no script from another site
    grid:
      body-width: 950px  # a line of 100 characters

website:
  title: trainlib
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 2
    contents:
      - text: The map
        href: nbs/index.ipynb
      - section: Lessons
        contents: $lessons
      - section: Chapters
        contents:
          - section: core
            contents: nbs/lib/core/*.ipynb
          - section: recipes
            contents: nbs/lib/recipes/*.ipynb
          - section: families
            contents: $families
          - section: models
            contents: nbs/lib/models/*.ipynb
          - section: data
            contents: nbs/lib/data/*.ipynb
          - section: commands
            contents: nbs/lib/commands/*.ipynb
          - section: for the lessons
            contents: nbs/lib/*.ipynb
      - section: Manual
        contents: docs/*.md
