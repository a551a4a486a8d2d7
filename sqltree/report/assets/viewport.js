const MIN_ZOOM = 0.02;
const MAX_ZOOM = 2.5;
const PRINT_WIDTH = 700; // pixels

/** Zooms and pans the drawn tree. Panning uses native scrolling, so scroll bars, touch and focus all work. */
class Viewport {
  constructor() {
    this.container = getById("viewport");
    this.content = getById("sheet");
    this.scale = 1;
    this.container.addEventListener("wheel", (event) => this.handleWheel(event), { passive: false });
    this.container.addEventListener("pointermove", (event) => this.handleDrag(event));
  }

  handleWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    this.zoomBy(2 ** (-Math.max(-60, Math.min(60, event.deltaY)) / 200), event.clientX, event.clientY);
  }

  handleDrag(event) {
    if (event.pointerType !== "mouse" || event.buttons !== 1 || event.target.closest(".card")) return;
    this.container.setPointerCapture(event.pointerId);
    this.container.scrollBy(-event.movementX, -event.movementY);
  }

  /** Apply `scale` and resize the scrollable area, which a CSS transform does not. Call it after any size change. */
  updateLayout() {
    const { offsetWidth: width, offsetHeight: height } = this.content;
    Object.assign(getById("extent").style, { width: `${width * this.scale}px`, height: `${height * this.scale}px` });
    this.content.style.transform = `scale(${this.scale})`;
    this.content.style.setProperty("--print-zoom", Math.min(PRINT_WIDTH / width, 1));
  }

  /** Multiply the scale by `factor`, keeping the client coordinates (x, y) fixed; by default, the center. */
  zoomBy(factor, x, y) {
    const bounds = this.container.getBoundingClientRect();
    [x, y] = [x ?? bounds.left + bounds.width / 2, y ?? bounds.top + bounds.height / 2];
    const [before, oldScale] = [this.content.getBoundingClientRect(), this.scale];
    this.scale = Math.max(MIN_ZOOM, Math.min(MAX_ZOOM, oldScale * factor));
    this.updateLayout();
    const [after, ratio] = [this.content.getBoundingClientRect(), this.scale / oldScale];
    this.container.scrollBy(after.left + (x - before.left) * ratio - x, after.top + (y - before.top) * ratio - y);
  }

  /** Scale the content to fit, but not below `minScale`. If its height cannot fit, fit only its width. */
  zoomToFit(minScale = MIN_ZOOM) {
    const widthScale = (this.container.offsetWidth - 2) / this.content.offsetWidth;
    const heightScale = (this.container.offsetHeight - 2) / this.content.offsetHeight;
    this.scale = Math.max(minScale, Math.min(widthScale, heightScale < minScale ? 1 : heightScale, 1.15) || 1);
    this.updateLayout();
  }

  /** Raise the scale to `minScale` if it is lower, and return whether it was. */
  zoomToAtLeast(minScale) {
    if (this.scale >= minScale) return false;
    this.scale = minScale;
    this.updateLayout();
    return true;
  }

  /** Call `updateDom`, then scroll so that the element that `getAnchor` returns keeps its screen position. */
  preservePosition(getAnchor, updateDom) {
    const before = getAnchor().getBoundingClientRect();
    updateDom();
    const after = getAnchor().getBoundingClientRect();
    this.container.scrollBy(after.left - before.left, after.top - before.top);
  }

  /** Scroll `element` into view. The built-in scrollIntoView would also scroll a notebook that embeds the page. */
  scrollToElement(element, centerVertically = false) {
    const [box, bounds] = [element.getBoundingClientRect(), this.container.getBoundingClientRect()];
    const margin = 56;
    const computeOffset = (start, end) =>
      Math.min(box[start] - bounds[start] - margin, 0) || Math.max(box[end] - bounds[end] + margin, 0);
    const centerOffset = (box.top + box.bottom - bounds.top - bounds.bottom) / 2;
    const verticalOffset = centerVertically ? centerOffset : computeOffset("top", "bottom");
    this.container.scrollBy(computeOffset("left", "right"), verticalOffset);
  }
}
