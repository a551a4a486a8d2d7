/** Draws the visible nodes of a TreeState as cards, joined by links whose width shows their share of the rows. */
class Canvas {
  constructor() {
    this.cardByNode = new Map();
    this.nodeByCard = new WeakMap();
  }

  /** Draw the whole tree. `getStyle` returns a node's prediction, detail, color and fill. */
  drawTree(tree, getStyle) {
    this.getStyle = getStyle;
    this.isRuleSet = "ruleIndex" in tree.nodes.at(-1);
    this.cardByNode.clear();
    getById("nodes").replaceChildren(this.createSubtree(tree.root, 0));
    getById("sheet").classList.toggle("rules", this.isRuleSet);
    this.drawLinks();
  }

  /** Redraw only `node` and its descendants. */
  redrawSubtree(node) {
    const oldSubtree = this.cardByNode.get(node).parentElement;
    for (const card of oldSubtree.querySelectorAll(".card")) this.cardByNode.delete(this.nodeByCard.get(card));
    oldSubtree.replaceWith(this.createSubtree(node, node.parent?.children.indexOf(node) ?? 0));
    this.drawLinks();
  }

  createSubtree(node, siblingIndex) {
    const card = this.createCard(node, this.getStyle(node), siblingIndex);
    const subtree = createElement("div", { class: "branch", role: "none" }, card);
    if (node.isExpanded) {
      const children = node.children.map((child, index) => this.createSubtree(child, index));
      subtree.append(setChildren(createElement("div", { class: "children", role: "none" }), children));
    }
    return subtree;
  }

  createCard(node, { prediction, detail, fill }, siblingIndex) {
    const barSegments = node.bar.map(([start, width, color]) =>
      createElement("i", { style: `left: ${100 * start}%; width: ${100 * width}%; background: ${color}` }),
    );
    const card = createElement(
      "div",
      {
        class: "card",
        role: "treeitem",
        tabindex: -1,
        style: `background: ${fill}`,
        title: node.name,
        "aria-level": node.depth + 1,
        "aria-posinset": siblingIndex + 1,
        "aria-setsize": node.parent?.children.length ?? 1,
      },
      !this.isRuleSet && createElement("span", { class: "node-id" }, `#${node.id}`),
      createElement("div", { class: "condition" }, node.condition),
      createElement(
        "div",
        { class: "statistics" },
        createElement("span", {}, createElement("b", {}, prediction), ` ${detail}`),
        createElement("span", { class: "rows" }, node.rows),
      ),
      node.observation && createElement("div", { class: "observation" }, node.observation),
      createElement("div", { class: "bar" }, ...barSegments),
      node.truncation && createElement("span", { class: "truncation" }, node.truncation),
    );
    if (node.children.length) {
      card.setAttribute("aria-expanded", node.isExpanded);
      const title = node.isExpanded ? "Close" : `Open: ${node.leafCount} leaves below`;
      const text = node.isExpanded ? "\u2212" : `+${node.leafCount}`;
      card.append(createElement("span", { class: "toggle", title, "aria-hidden": true }, text));
    }
    this.cardByNode.set(node, card);
    this.nodeByCard.set(card, node);
    return card;
  }

  /** Draw a curve from each card to its parent's. Links of equal style share one SVG path, to keep the DOM small. */
  drawLinks() {
    const getCenterY = (card) => card.offsetTop + card.offsetHeight / 2;
    const pathDataByStyle = new Map();
    for (const [node, card] of this.cardByNode) {
      const parentCard = this.cardByNode.get(node.parent);
      if (!parentCard) continue;
      const [x1, y1] = [parentCard.offsetLeft + parentCard.offsetWidth, getCenterY(parentCard)];
      const [x2, y2] = [card.offsetLeft, getCenterY(card)];
      const controlX = (x1 + x2) / 2;
      const curve = `M${x1} ${y1}C${controlX} ${y1} ${controlX} ${y2} ${x2} ${y2}`;
      const style = `stroke: ${this.getStyle(node).color}; stroke-width: ${Math.round(3 + 32 * node.share) / 2}`;
      pathDataByStyle.set(style, (pathDataByStyle.get(style) ?? "") + curve);
    }
    const paths = [...pathDataByStyle].map(([style, pathData]) => {
      const path = document.createElementNS(getById("links").namespaceURI, "path");
      path.setAttribute("style", style);
      path.setAttribute("d", pathData);
      return path;
    });
    getById("links").replaceChildren(...paths);
  }
}

/**
 * Return a `getStyle` that shades each card by its rate of one class, and the `legendItem` for that color scale.
 * A rate is a [number, formatted text] pair, and `zeroRate` is that of a class that a node omits.
 */
function createRateShading(tree, classIndex, className, color, zeroRate) {
  const getRate = (node) => node.rates[classIndex] ?? zeroRate;
  const rates = tree.nodes.map(getRate).sort((a, b) => a[0] - b[0]);
  const [[minRate, minText], [maxRate, maxText]] = [rates[0], rates.at(-1)];
  const tintColor = (strength) => `color-mix(in srgb, ${color} ${42 * strength}%, white)`;
  const gradientStyle = `width: 70px; background: linear-gradient(90deg, white, ${tintColor(1)})`;
  return {
    getStyle: (node) => ({
      prediction: getRate(node)[1],
      detail: className,
      color,
      fill: tintColor((getRate(node)[0] - minRate) / (maxRate - minRate || 1)),
    }),
    legendItem: createElement(
      "li",
      {},
      `Shade: ${minText}`,
      createElement("span", { class: "swatch", style: gradientStyle }),
      `${maxText} ${className}`,
    ),
  };
}
