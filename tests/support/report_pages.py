"""Helpers that read a report: its embedded data, and scripts that any browser can run on it."""

import json
import re

# Returns the text of each card that overlaps another card, or whose labels overlap or overflow.
FIND_MISPLACED_CARDS_JS = """(selector) => {
  const cards = [...document.querySelectorAll(selector)];
  const boxes = cards.map((card) => (card.querySelector(":scope > rect") ?? card).getBoundingClientRect());
  const overlaps = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 3 && b.top < a.bottom - 3;
  const isInside = (a, b) => a.left >= b.left && a.right <= b.right + 1 && a.top >= b.top && a.bottom <= b.bottom + 1;
  const getTextBounds = (element) => {
    const range = new Range();
    range.selectNodeContents(element);
    return range.getBoundingClientRect();
  };
  return cards.filter((card, index) => {
    const labels = [...card.querySelectorAll("text, .condition, .statistics > span")].map(getTextBounds);
    return !isInside(boxes[index], card.closest("svg, #extent").getBoundingClientRect())
      || boxes.some((box, other) => other < index && overlaps(box, boxes[index]))
      || labels.some((label, labelIndex) => !isInside(label, boxes[index])
        || labels.slice(0, labelIndex).some((b) => overlaps(label, b)));
  }).map((card) => card.textContent);
}"""

# Clicks every card, and returns the row count and the SQL query that the panel shows for it.
READ_ALL_PANELS_JS = """() => [...document.querySelectorAll(".card")].map((card) => {
  card.click();
  return [document.querySelector(".facts dd").textContent, document.querySelector("#sql").textContent];
})"""


def extract_page_data(html):
    """Return the JSON that the page embeds for its script."""
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', html)[1])
