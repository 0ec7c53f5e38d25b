// The only ways in which the page is written to. A string always becomes a text node.

/**
 * @param {string} tag
 * @param {string} classes
 * @param {...(Node | string)} children
 * @returns {HTMLElement}
 */
export function el(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  element.append(...children);
  return element;
}

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @returns {T}
 */
export function find(selector, type) {
  const found = document.querySelector(selector);
  if (!(found instanceof type)) throw new Error(`the page has no ${selector}`);
  return found;
}

/**
 * Leaves equal text alone, which a screen reader would otherwise read again.
 * @param {Element} element
 * @param {string} text
 * @param {string} [tone]
 */
export function say(element, text, tone = "") {
  if (element.textContent !== text) element.textContent = text;
  for (const each of ["good", "busy", "bad"]) element.classList.toggle(each, each === tone);
}

/**
 * Replaces an element's content only if it differs, so that a selection in it survives.
 * @param {Element} element
 * @param {Node[]} children
 */
export function fill(element, children) {
  const old = element.childNodes;
  const same = old.length === children.length && children.every((child, index) => child.isEqualNode(old.item(index)));
  if (!same) element.replaceChildren(...children);
}

/**
 * A caption over a bar.
 * @param {string} name
 * @param {string} value
 * @param {number} share
 * @param {string} tone
 * @returns {HTMLElement}
 */
export function gauge(name, value, share, tone) {
  const level = el("span", "");
  level.style.width = `${Math.round(100 * Math.min(1, share || 0))}%`;
  return el(
    "span",
    "gauge",
    el("span", "line small", el("span", "", name), el("span", "", value)),
    el("span", `bar ${tone}`, level),
  );
}

/** @type {(one: string, other: string) => number} */
export const byName = new Intl.Collator("en", { numeric: true }).compare;

/** @typedef {{key: string, text: string, urgent: boolean, draw: (item: HTMLElement) => void}} Row */

/** A titled list with a search box. It draws one page of rows, however many there are. */
export class Section {
  /** @type {Map<string, HTMLElement>} */
  #items = new Map();
  /** @type {Row[]} */
  #rows = [];

  /**
   * @param {string} id
   * @param {number} page
   */
  constructor(id, page) {
    this.limit = page;
    this.count = find(`#${id} .count`, HTMLElement);
    this.note = find(`#${id} .note`, HTMLElement);
    this.list = find(`#${id} .rows`, HTMLElement);
    this.search = find(`#${id} input`, HTMLInputElement);
    this.more = find(`#${id} .more`, HTMLButtonElement);
    this.search.addEventListener("input", () => this.show(this.#rows));
    this.more.addEventListener("click", () => {
      this.limit += page;
      this.show(this.#rows);
    });
  }

  /**
   * While all rows fit, each keeps its place. Otherwise the urgent ones come first.
   * @param {Row[]} rows
   */
  show(rows) {
    this.#rows = rows;
    const wanted = this.search.value.trim().toLowerCase();
    const found = rows.filter((row) => row.text.toLowerCase().includes(wanted));
    if (found.length > this.limit) found.sort((one, other) => Number(other.urgent) - Number(one.urgent));
    const focused = document.activeElement;
    const items = new Map();
    for (const row of found.slice(0, this.limit)) {
      const item = this.#items.get(row.key) ?? el("li", "");
      row.draw(item);
      items.set(row.key, item);
    }
    for (const [key, item] of this.#items) if (!items.has(key)) item.remove();
    [...items.values()].forEach((item, index) => {
      const occupant = this.list.children.item(index);
      if (occupant !== item) this.list.insertBefore(item, occupant);
    });
    this.#items = items;
    if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
    this.more.hidden = found.length <= this.limit;
    say(this.more, `Show more (${found.length - items.size} left)`);
  }
}
