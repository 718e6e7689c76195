// A list of any length. Only the rows in sight exist as elements.

import { element, setChildren, setText } from "./dom.js";

/** As in views.css. */
const ROW_HEIGHT = 28;

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {string} width A track of a CSS grid.
 * @property {boolean} [minor] Left out where the list is narrow.
 * @property {(row: Row) => string} text
 * @property {(row: Row) => string} [style] Class names.
 * @property {(row: Row) => number | null} [meter] From 0 to 1.
 */

/** @template Row */
export class Table {
  /** @type {Row[]} */
  #rows = [];
  /** The key of the row that the keyboard is on. It stays with its row as others come and go. */
  #chosen = "";
  #grid = element("div");
  #body = element("div");
  #empty = element("p", "empty");

  /**
   * @param {HTMLElement} panel
   * @param {Column<Row>[]} columns
   * @param {(row: Row) => string} key
   * @param {(key: string) => void} [open]
   */
  constructor(panel, columns, key, open) {
    this.panel = panel;
    this.columns = columns;
    this.key = key;
    this.open = open;
    const titles = columns.map(({ title, minor }) => Object.assign(element("div", minor ? "minor" : "", title), { role: "columnheader" }));
    const head = Object.assign(element("div", "head", ...titles), { role: "row", ariaRowIndex: "1" });
    Object.assign(this.#grid, { role: "grid", tabIndex: 0, ariaLabel: panel.id });
    this.#grid.style.setProperty("--columns", columns.map(({ width }) => width).join(" "));
    this.#grid.style.setProperty("--few-columns", columns.map(({ width, minor }) => (minor ? "" : width)).join(" "));
    this.#body.role = "rowgroup";
    this.#grid.append(head, this.#body);
    panel.append(this.#grid, this.#empty);
    this.#grid.addEventListener("scroll", () => this.#draw());
    this.#grid.addEventListener("keydown", (event) => this.#press(event));
    this.#body.addEventListener("pointerup", ({ button, clientY }) => {
      if (button !== 0) return;
      this.#choose(Math.floor((clientY - this.#body.getBoundingClientRect().top) / ROW_HEIGHT));
      this.open?.(this.#chosen);
    });
    new ResizeObserver(() => this.#draw()).observe(this.#grid);
  }

  /**
   * @param {Row[]} rows
   * @param {string} whenEmpty
   */
  show(rows, whenEmpty) {
    this.#rows = rows;
    setText(this.#empty, rows.length ? "" : whenEmpty);
    this.#grid.ariaRowCount = String(rows.length + 1);
    this.#body.style.height = `${rows.length * ROW_HEIGHT}px`;
    this.#draw();
  }

  focus() {
    this.#grid.focus();
  }

  get first() {
    return Math.floor(this.#grid.scrollTop / ROW_HEIGHT);
  }

  get #fitting() {
    return Math.ceil(this.#grid.clientHeight / ROW_HEIGHT);
  }

  get inSight() {
    return this.#rows.slice(this.first, this.first + this.#fitting);
  }

  #draw() {
    const [rows, first] = [this.inSight, this.first];
    setChildren(this.#body, rows.map((row, offset) => this.#row(row, first + offset)));
    this.#grid.setAttribute("aria-activedescendant", this.#body.querySelector("[aria-selected=true]")?.id ?? "");
  }

  /**
   * @param {Row} row
   * @param {number} index
   */
  #row(row, index) {
    const cells = this.columns.map((column) => {
      const [text, full] = [column.text(row), column.meter?.(row)];
      const content = element("span", column.style?.(row), text);
      if (full != null) {
        content.classList.add("meter");
        content.style.setProperty("--full", `${Math.round(Math.min(full, 1) * 100)}%`);
      }
      return Object.assign(element("div", column.minor ? "minor" : "", content), { role: "gridcell", title: text });
    });
    const line = Object.assign(element("div", "", ...cells), { role: "row", id: `${this.panel.id}-${this.key(row)}` });
    Object.assign(line, { ariaRowIndex: String(index + 2), ariaSelected: String(this.key(row) === this.#chosen) });
    line.style.top = `${index * ROW_HEIGHT}px`;
    return line;
  }

  /** @param {number} wanted */
  #choose(wanted) {
    const index = Math.max(0, Math.min(wanted, this.#rows.length - 1));
    if (index >= this.#rows.length) return;
    this.#chosen = this.key(this.#rows[index]);
    const top = index * ROW_HEIGHT;
    // The heading covers one row's height.
    this.#grid.scrollTop = Math.min(top, Math.max(this.#grid.scrollTop, top + 2 * ROW_HEIGHT - this.#grid.clientHeight));
    this.#draw();
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const at = this.#rows.findIndex((row) => this.key(row) === this.#chosen);
    const page = this.#fitting - 2;
    /** @type {Record<string, number | undefined>} */
    const targets = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + page, PageUp: at - page, Home: 0, End: Infinity, Enter: at };
    const target = targets[event.key];
    if (target === undefined || this.#rows.length === 0) return;
    event.preventDefault();
    this.#choose(target);
    if (event.key === "Enter") this.open?.(this.#chosen);
  }
}
