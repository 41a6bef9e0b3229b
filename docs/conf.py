from nsaad_bids import __version__

project = "nsaad-bids"
release = __version__
extensions = ["myst_parser", "sphinxarg.ext"]
myst_heading_anchors = 3
# Smart quotes would turn the two hyphens of an option into a dash.
smartquotes = False
html_theme = "furo"
html_show_copyright = False
