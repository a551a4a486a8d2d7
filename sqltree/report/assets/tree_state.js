/** The nodes of one tree, and which of them are expanded. It does not access the DOM. */
class TreeState {
  /** `records` are the node objects that html/tree_data.py writes, parents first. */
  constructor(records) {
    this.nodes = records.map((record) => ({ ...record, parent: null, depth: 0, isExpanded: false }));
    for (const node of this.nodes) {
      node.children = node.children.map((index) => this.nodes[index]);
      for (const child of node.children) Object.assign(child, { parent: node, depth: node.depth + 1 });
    }
    this.root = this.nodes[0];
    this.depth = this.nodes.reduce((maxDepth, node) => Math.max(maxDepth, node.depth), 0);
  }

  expandToDepth(depth) {
    for (const node of this.nodes) node.isExpanded = node.depth < depth && node.children.length > 0;
  }

  /** Return the greatest depth at which the drawn tree is at most `maxRows` cards high, but at least the first split. */
  findMaxDepth(maxRows) {
    const countRows = (depth) =>
      this.nodes.filter((node) => node.depth === depth || (node.depth < depth && !node.children.length)).length;
    let depth = Math.min(1, this.depth);
    while (depth < this.depth && countRows(depth + 1) <= maxRows) depth += 1;
    return depth;
  }

  /** Return the nodes that have no collapsed ancestor, in preorder. */
  getVisibleNodes() {
    const listSubtree = (node) => [node, ...(node.isExpanded ? node.children.flatMap(listSubtree) : [])];
    return listSubtree(this.root);
  }

  /** Return the nodes from the root down to `node`, inclusive. */
  getPath(node) {
    return node ? [...this.getPath(node.parent), node] : [];
  }

  /** Return the node named `query`, such as "node 12" or "#12", or else those whose condition or prediction contains it. */
  findNodes(query) {
    const normalizeText = (text) => text.normalize("NFD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
    const term = normalizeText(query.trim());
    if (!term) return [];
    const nameMatches = this.nodes.filter((node) => [normalizeText(node.name), `#${node.id}`].includes(term));
    const containsTerm = (node) =>
      [node.fullCondition ?? node.condition, node.prediction].some((text) => normalizeText(text).includes(term));
    return nameMatches.length ? nameMatches : this.nodes.filter(containsTerm).sort((a, b) => a.depth - b.depth);
  }
}
