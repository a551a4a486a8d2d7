"""Visualizations of a model: the HTML report, SVG, Graphviz DOT and colored terminal output.

Start with `node_style`, which prepares the nodes for all four renderers.
"""
