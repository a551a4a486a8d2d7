const MAX_STACKED_COLUMNS = 4; // numbers on one line of the panel

/** Return the SQL query for the rows that reach the last node of `path`. html/node_sql.py writes the fragments. */
function buildNodeQuery(path, query, table) {
  const node = path.at(-1);
  const pathPredicates = path.map((step) => step.predicate).filter(Boolean);
  const nodePredicates = "ruleIndex" in node ? [`${query.ruleIndex} = ${node.ruleIndex}`] : pathPredicates;
  const predicates = [...query.trainingFilters, ...nodePredicates];
  const fractions = path.map((step) => step.fraction).filter(Boolean);
  const select = fractions.length ? `SELECT *,\n  ${fractions.join("\n  * ")} AS sqltree_part` : "SELECT *";
  const lines = [select, `FROM ${query.tableWrapper.join(table)}`];
  if (predicates.length) lines.push(`WHERE ${predicates.join("\n  AND ")}`);
  return lines.join("\n");
}

/** The side panel with the selected node's path, statistics, tables and SQL query. */
class DetailsPanel {
  /** `goToNode` is called with the node whose step the user clicks in the path. */
  constructor(query, goToNode) {
    this.query = query;
    this.goToNode = goToNode;
    getById("table").value = query.table;
    getById("table").addEventListener("input", () => this.showQuery());
    getById("copy").addEventListener("click", () => this.copyQuery());
  }

  /** Show the last node of `path`, which starts at the root. */
  showNode(path) {
    this.path = path;
    const node = path.at(-1);
    const statistics = node.statistics.map(([name, value]) =>
      createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value)),
    );
    getById("details").replaceChildren(
      createElement("h2", {}, node.name),
      createElement("ol", { class: "path" }, ...path.slice(1).map((step, index) => this.createPathStep(step, index))),
      createElement("dl", { class: "facts" }, ...statistics),
      ...node.tables.map((table) => this.createSection(table)),
      createElement("ul", { class: "notes" }, ...node.notes.map((note) => createElement("li", {}, note))),
    );
    this.showQuery();
  }

  createPathStep(node, index) {
    const link = createElement("button", { type: "button", class: "link" }, node.fullCondition ?? node.condition);
    link.addEventListener("click", () => this.goToNode(node));
    return createElement("li", {}, createElement("small", {}, index ? "AND" : "IF"), link);
  }

  createSection(table) {
    const caption = table.caption && createElement("p", { class: "description" }, table.caption);
    return createElement("section", {}, createElement("h3", {}, table.title), caption, this.createTable(table));
  }

  /** If `isStacked`, each row's label is on its own line, and its numbers wrap below it. */
  createTable({ rows: [headers, ...rows], colors, isStacked, isFirstChosen }) {
    const createRow = (tag, [label, ...numbers], color) =>
      createElement(
        "tr",
        {},
        createElement(tag, {}, color && createSwatch(color), label),
        ...numbers.map((text) => createElement(tag, { class: "number" }, text)),
      );
    const head = createElement("thead", {}, createRow("th", headers.map((header) => header.replaceAll("_", " "))));
    const body = createElement("tbody", {}, ...rows.map((row, index) => createRow("td", row, colors?.[index])));
    if (isFirstChosen) body.rows[0].cells[0].append(" ", createElement("mark", {}, "chosen"));
    const table = createElement("table", { class: isStacked ? "stacked" : "plain" }, headers.length && head, body);
    table.style.setProperty("--column-count", Math.min(headers.length - 1, MAX_STACKED_COLUMNS));
    return createElement("div", { class: "scroller" }, table);
  }

  /** Scroll the page until the node's statistics are visible, but keep the top of the element `anchor` in view. */
  revealStatistics(anchor) {
    const statistics = getById("details").querySelector("section:has(.swatch)") ?? document.querySelector(".facts");
    const overflow = statistics.getBoundingClientRect().bottom + 12 - innerHeight;
    scrollBy(0, Math.max(Math.min(overflow, anchor.getBoundingClientRect().top), 0));
  }

  showQuery() {
    const isFractional = this.path.some((step) => step.fraction);
    getById("sql").textContent = buildNodeQuery(this.path, this.query, getById("table").value);
    getById("sql-note").textContent = [
      isFractional ? "A row with a NULL goes down every branch, and sqltree_part is how much of it comes here." : "",
      this.query.note,
    ].join(" ");
    getById("copy").textContent = "Copy";
  }

  /** Copy the query with execCommand, because notebooks deny their iframes the Clipboard API. */
  copyQuery() {
    getSelection().selectAllChildren(getById("sql"));
    getById("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  }
}
