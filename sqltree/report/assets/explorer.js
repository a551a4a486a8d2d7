// The approximate space that one card takes, in pixels.
const ROW_HEIGHT = 68;
const COLUMN_WIDTH = 272;
const MIN_LEGIBLE_ZOOM = 0.75;

/** The controller of the tree tab: it applies toolbar, mouse and keyboard events to the tree, canvas and panel. */
class Explorer {
  /** `onNavigate` is called after the user selects a node, with whether that was by a single key. */
  constructor(data, onNavigate) {
    this.data = data;
    this.onNavigate = onNavigate;
    this.canvas = new Canvas();
    this.viewport = new Viewport();
    this.panel = new DetailsPanel(data.query, (node) => this.jumpToNode(node));
    const addListener = (id, type, listener) => getById(id)?.addEventListener(type, listener);
    addListener("picker", "change", (event) => {
      this.loadTree(event.target.selectedIndex);
      this.onNavigate(false);
    });
    addListener("shade", "change", () => this.redrawTree());
    addListener("depth", "input", (event) => this.expandToDepth(event.target.valueAsNumber));
    addListener("search", "input", () => this.updateSearch());
    addListener("search", "keydown", (event) => event.key === "Enter" && this.goToMatch(event.shiftKey ? -1 : 1));
    addListener("zoom-in", "click", () => this.viewport.zoomBy(1.25));
    addListener("zoom-out", "click", () => this.viewport.zoomBy(0.8));
    addListener("zoom-fit", "click", () => this.viewport.zoomToFit());
    addListener("nodes", "click", (event) => this.handleClick(event));
    // A drag moves the focus from a card to the viewport.
    addListener("viewport", "keydown", (event) => this.handleKey(event));
  }

  /** Show the tree at `treeIndex`, expanded as deep as fits the viewport at a legible zoom. */
  loadTree(treeIndex) {
    this.treeIndex = treeIndex;
    if (getById("picker")) getById("picker").selectedIndex = treeIndex;
    this.tree = new TreeState(this.data.trees[treeIndex].nodes);
    this.selectedNode = this.tree.root;
    this.matches = [];
    getById("search").value = getById("matches").value = "";
    getById("depth").max = this.tree.depth;
    getById("depth-control").hidden = this.tree.depth < 2;
    const { offsetWidth: width, offsetHeight: height } = this.viewport.container;
    const maxColumns = Math.max(Math.floor(width / MIN_LEGIBLE_ZOOM / COLUMN_WIDTH), 2);
    const maxRows = Math.max(height / MIN_LEGIBLE_ZOOM / ROW_HEIGHT, 8);
    const maxDepthForWidth = this.tree.depth <= maxColumns ? maxColumns : maxColumns - 1;
    this.expandToDepth(Math.min(this.tree.findMaxDepth(maxRows), maxDepthForWidth));
  }

  expandToDepth(depth) {
    getById("depth").value = getById("depth-shown").textContent = depth;
    this.tree.expandToDepth(depth);
    this.selectedNode = this.tree.getPath(this.selectedNode).slice(0, depth + 1).at(-1);
    this.redrawTree();
    this.viewport.zoomToFit(MIN_LEGIBLE_ZOOM);
    this.viewport.scrollToElement(this.getCard(this.selectedNode), true);
  }

  getCard(node) {
    return this.canvas.cardByNode.get(node);
  }

  redrawTree() {
    const option = getById("shade")?.selectedOptions[0];
    const { classColors, zeroRate } = this.data;
    const shading =
      option?.value && createRateShading(this.tree, option.value, option.text, classColors[option.value], zeroRate);
    this.canvas.drawTree(this.tree, shading ? shading.getStyle : (node) => node);
    const legend = this.data.legend.map(([color, label]) => createElement("li", {}, createSwatch(color), label));
    getById("legend").replaceChildren(...legend, ...(shading ? [shading.legendItem] : []));
    this.restoreViewState();
  }

  redrawSubtree(node) {
    this.canvas.redrawSubtree(node);
    this.restoreViewState();
  }

  /** Reapply the layout, search highlights and selection, which redrawing discards. */
  restoreViewState() {
    this.viewport.updateLayout();
    this.highlightMatches();
    this.selectNode(this.selectedNode);
  }

  selectNode(node) {
    for (const affected of [this.selectedNode, node]) {
      this.getCard(affected)?.setAttribute("aria-selected", affected === node);
      this.getCard(affected)?.setAttribute("tabindex", affected === node ? 0 : -1);
    }
    this.selectedNode = node;
    this.panel.showNode(this.tree.getPath(node));
  }

  /** Expand the ancestors of `node`, select it and scroll to it. `zoomsIn` also makes it legible. */
  goToNode(node, moveFocus = true, zoomsIn = false) {
    const collapsed = this.tree.getPath(node.parent).filter((ancestor) => !ancestor.isExpanded);
    for (const ancestor of collapsed) ancestor.isExpanded = true;
    if (collapsed.length) this.redrawSubtree(collapsed[0]);
    this.selectNode(node);
    const hasZoomed = zoomsIn && this.viewport.zoomToAtLeast(MIN_LEGIBLE_ZOOM);
    this.viewport.scrollToElement(this.getCard(node), hasZoomed || collapsed.length > 0);
    if (moveFocus) this.getCard(node).focus({ preventScroll: true });
  }

  /** Go to `node` from a link or a search, at a legible zoom, and record that in the history. */
  jumpToNode(node, moveFocus = true) {
    this.goToNode(node, moveFocus, true);
    this.panel.revealStatistics(getById(moveFocus ? "viewport" : "search"));
    this.onNavigate(false);
  }

  toggleNode(node) {
    if (!node.children.length) return;
    node.isExpanded = !node.isExpanded;
    this.viewport.preservePosition(() => this.getCard(node), () => this.redrawSubtree(node));
    const middleChild = node.children[Math.floor(node.children.length / 2)];
    if (node.isExpanded) this.viewport.scrollToElement(this.getCard(middleChild));
    this.goToNode(node);
  }

  handleClick(event) {
    const node = this.canvas.nodeByCard.get(event.target.closest(".card"));
    if (!node) return;
    this.selectNode(node);
    if (event.target.closest(".toggle") || event.detail === 2) this.toggleNode(node);
    else this.panel.revealStatistics(getById("viewport"));
    this.onNavigate(false);
  }

  handleKey(event) {
    const [node, visibleNodes] = [this.selectedNode, this.tree.getVisibleNodes()];
    const moveTo = (destination) => destination && this.goToNode(destination);
    const action = {
      ArrowDown: () => moveTo(visibleNodes[visibleNodes.indexOf(node) + 1]),
      ArrowUp: () => moveTo(visibleNodes[visibleNodes.indexOf(node) - 1]),
      ArrowRight: () => (node.isExpanded ? moveTo(node.children[0]) : this.toggleNode(node)),
      ArrowLeft: () => (node.isExpanded ? this.toggleNode(node) : moveTo(node.parent)),
      Home: () => moveTo(visibleNodes[0]),
      End: () => moveTo(visibleNodes.at(-1)),
      Enter: () => this.toggleNode(node),
      " ": () => this.toggleNode(node),
      "+": () => this.viewport.zoomBy(1.25),
      "-": () => this.viewport.zoomBy(0.8),
      0: () => this.viewport.zoomToFit(),
      "/": () => getById("search").focus(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
    if (this.selectedNode !== node) this.onNavigate(true);
  }

  /** Highlight and count the matches. The selection moves only on Enter, since a prefix matches other nodes. */
  updateSearch() {
    this.matches = this.tree.findNodes(getById("search").value);
    this.matchIndex = null;
    this.highlightMatches();
    const summary = this.matches.length ? `${this.matches.length} found: press Enter` : "No match";
    getById("matches").value = getById("search").value.trim() && summary;
  }

  /** Move `offset` search results forward from the current one, wrapping around. */
  goToMatch(offset) {
    const matchCount = this.matches.length;
    if (!matchCount) return;
    this.matchIndex = ((this.matchIndex ?? (offset > 0 ? -1 : 0)) + offset + matchCount) % matchCount;
    getById("matches").value = `${this.matchIndex + 1} of ${matchCount}`;
    this.jumpToNode(this.matches[this.matchIndex], false);
  }

  highlightMatches() {
    const matches = new Set(this.matches);
    for (const [node, card] of this.canvas.cardByNode) card.classList.toggle("match", matches.has(node));
  }
}
