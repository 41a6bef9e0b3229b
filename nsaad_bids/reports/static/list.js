// The table of scans. Only the rows near the viewport exist, so rendering does not depend on the cohort's size.

import { createSliceFigure, getOutlineStyleByLabel } from "#detail";
import { createButton, createElement, createTag, query, setChildren } from "#dom";
import { compareNaturally, formatNumber, formatPValue, formatVolume } from "#format";
import { getGroupColumns, getGroupValue } from "#groups";
import { createReviewTag, isRated } from "#ratings";

const ROW_HEIGHT_PX = 52;
const OVERSCAN_ROW_COUNT = 12;
const THUMBNAIL_WIDTH_PX = 58;
const MIN_NAME_WIDTH_PX = 100;

/** Return the scan's rank in the default order. The scans that most need attention have the lowest. */
function getReviewPriority(scan, { review }) {
  if (["lapsed", "disputed", "edited"].includes(review)) return 0;
  if (scan.qc_warnings.length) return 1;
  if (scan.status !== "ok") return scan.is_ratable ? 2 : 5;
  return scan.finding_count ? 3 : 4;
}

function createNoteTag(scan, state) {
  if (scan.status !== "ok") return createTag(scan.status.replace("no_t1w", "no T1w"), "bad");
  return scan.qc_warnings.length ? createTag("doubtful", "warn") : scan.edited && state.review !== "edited" && createTag("edited");
}

// Each takes the scan, its review state and its final metrics.
const FILTERS = {
  "All scans": () => true,
  Doubtful: (scan, { review }) => scan.qc_warnings.length > 0 || review === "lapsed" || review === "disputed",
  "With findings": (scan, state, metrics) => metrics.finding_count > 0,
  "With no finding": (scan, state, metrics) => metrics.finding_count === 0,
  "Not examined": (scan) => scan.status !== "ok",
  "Not rated": (scan, state) => !isRated(state),
  "Not rated by me": (scan, state) => !state.ownRating,
  Accepted: (scan, { review }) => review === "accepted",
  "To edit": (scan, { review }) => review === "edit",
  Rejected: (scan, { review }) => review === "rejected",
  Disputed: (scan, { review }) => review === "disputed",
  Edited: (scan) => scan.edited,
  Lapsed: (scan, { review }) => review === "lapsed",
};

/** Split at spaces, except inside double quotes, as in `site="New York"`. */
const parseSearchTerms = (text) => (text.toLowerCase().match(/(?:"[^"]*"?|[^\s"])+/g) ?? []).map((term) => term.replaceAll('"', ""));

/** A term matches any part of the scan's name, but only the whole of a value or of a `column=value` pair. */
function matchesTerms(scan, metrics, terms) {
  const fields = [["status", scan.status], ["side", metrics.side ?? ""], ...Object.entries(scan.groups)];
  const exactTerms = fields.flatMap(([column, value]) => [value.toLowerCase(), `${column}=${value}`.toLowerCase()]);
  return terms.every((term) => scan.scan.toLowerCase().includes(term) || exactTerms.includes(term));
}

function parseCell(cell) {
  if (cell === "n/a") return null;
  return Number.isFinite(Number(cell)) ? Number(cell) : cell;
}

function compareValues(first, second) {
  return typeof first === "number" && typeof second === "number" ? first - second : compareNaturally(first, second);
}

function buildColumns(scans) {
  const hasGroundTruth = scans.some((scan) => scan.truth_ml != null);
  return [
    { title: "Scan", getValue: (scan) => scan.scan, createCell: (scan) => createElement("span", {}, scan.scan) },
    { title: "Note", width: 82, getValue: getReviewPriority, createCell: createNoteTag },
    { title: "Side", width: 50, getValue: (scan, state, metrics) => metrics.side },
    { title: "ml", width: 54, getValue: (scan, state, metrics) => metrics.volume_ml, formatValue: formatVolume },
    { title: "p", width: 58, getValue: (scan) => scan.p_value, formatValue: formatPValue },
    ...(hasGroundTruth ? [{ title: "Dice", width: 56, getValue: (scan) => scan.dice, formatValue: (dice) => formatNumber(dice, 2) }] : []),
    ...getGroupColumns(scans).map((title) => ({
      title,
      width: 76,
      isOptional: true,
      isHidden: true,
      getValue: (scan) => parseCell(getGroupValue(scan, title)),
      createCell: (scan) => createElement("span", {}, getGroupValue(scan, title)),
    })),
    { title: "Rating", width: 92, getValue: (scan, state) => createReviewTag(state)?.textContent, createCell: (scan, state) => createReviewTag(state) },
  ];
}

export class ScanList {
  visibleScans = [];
  selected = null;

  constructor(store, onSelect) {
    Object.assign(this, { store, onSelect, root: query("#rows"), allColumns: buildColumns(store.scans) });
    this.sortOrder = { column: this.allColumns[1], direction: 1 };
    setChildren(query("#show"), Object.keys(FILTERS).map((name) => createElement("option", {}, name)));
    this.#renderColumnMenu();
    // A row is replaced as soon as it is pressed, so the browser would not move the focus out of the filter.
    this.root.onmousedown = () => this.root.focus({ preventScroll: true });
    this.root.onscroll = () => this.render();
    addEventListener("resize", () => this.render());
  }

  get columns() {
    return this.allColumns.filter((column) => !column.isHidden);
  }

  /** Rating a scan does not call this, so that rows do not move under the rater. */
  filterAndSort() {
    const terms = parseSearchTerms(query("#search").value);
    const passesFilter = FILTERS[query("#show").value];
    const { column, direction } = this.sortOrder;
    const rows = this.store.scans
      .map((scan) => this.#getRowData(scan))
      .filter(([scan, state, metrics]) => passesFilter(scan, state, metrics) && matchesTerms(scan, metrics, terms))
      .map((data) => ({ scan: data[0], value: column.getValue(...data) }));
    // Missing values come last in both directions.
    rows.sort(({ value: first }, { value: second }) => (first == null || second == null ? (first == null) - (second == null) : direction * compareValues(first, second)));
    this.visibleScans = rows.map(({ scan }) => scan);
    query("#match-count").textContent = rows.length < this.store.scans.length ? `${rows.length} of ${this.store.scans.length}` : "";
    this.#renderHeadings();
  }

  render() {
    const { scrollTop, clientHeight } = this.root;
    if (!clientHeight) return;
    const end = Math.min(this.visibleScans.length, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT_PX) + OVERSCAN_ROW_COUNT);
    const start = Math.max(0, Math.min(end, Math.floor(scrollTop / ROW_HEIGHT_PX)) - OVERSCAN_ROW_COUNT);
    const createSpacer = (rowCount) => createElement("tr", { class: "spacer", style: `height: ${rowCount * ROW_HEIGHT_PX}px` });
    const rows = this.visibleScans.slice(start, end).map((scan) => this.#createRow(scan));
    setChildren(query("tbody", this.root), createSpacer(start), rows, createSpacer(this.visibleScans.length - end));
  }

  scrollToSelected() {
    const top = this.visibleScans.indexOf(this.selected) * ROW_HEIGHT_PX;
    const maxOffset = this.root.clientHeight - query("thead", this.root).offsetHeight - ROW_HEIGHT_PX;
    // The table must have its full height before it can scroll.
    query("table", this.root).style.height = `${this.visibleScans.length * ROW_HEIGHT_PX}px`;
    this.root.scrollTop = Math.max(Math.min(this.root.scrollTop, top), top - maxOffset);
  }

  #getRowData(scan) {
    return [scan, this.store.getState(scan), this.store.getFinalMetrics(scan)];
  }

  #sortBy(column) {
    this.sortOrder = { column, direction: this.sortOrder.column === column ? -this.sortOrder.direction : 1 };
    this.filterAndSort();
    this.onSelect(this.visibleScans[0]);
  }

  #renderHeadings() {
    const headings = this.columns.map((column) => {
      const sortOrder = column !== this.sortOrder.column ? "none" : this.sortOrder.direction > 0 ? "ascending" : "descending";
      const attributes = { "data-title": column.title, "aria-sort": sortOrder, class: column.formatValue && "number", style: column.width && `width: ${column.width}px` };
      return createElement("th", attributes, createButton(column.title, () => this.#sortBy(column), { class: "link" }));
    });
    setChildren(query("thead tr", this.root), createElement("th", { style: `width: ${THUMBNAIL_WIDTH_PX}px`, "aria-label": "Thumbnail" }), headings);
    const minWidth = this.columns.reduce((sum, { width = MIN_NAME_WIDTH_PX }) => sum + width, THUMBNAIL_WIDTH_PX);
    query(".panes").style.setProperty("--table-width", `${minWidth}px`);
  }

  #renderColumnMenu() {
    const checkboxes = this.allColumns.filter((column) => column.isOptional).map((column) => {
      const onchange = ({ target }) => {
        column.isHidden = !target.checked;
        this.#renderHeadings();
        this.render();
      };
      return createElement("label", {}, createElement("input", { type: "checkbox", onchange }), column.title);
    });
    setChildren(query("#columns div"), checkboxes);
    query("#columns").hidden = !checkboxes.length;
    document.addEventListener("click", ({ target }) => (query("#columns").open &&= query("#columns").contains(target)));
  }

  #createRow(scan) {
    const data = this.#getRowData(scan);
    const { findings = [], overview = [] } = this.store.getDetails(scan) ?? {};
    const thumbnail = (!findings[0]?.candidate && findings[0]?.picture) || overview[1] || overview[0];
    const cells = this.columns.map(({ getValue, createCell, formatValue }) =>
      createElement("td", { class: formatValue && "number" }, createCell ? createCell(...data) : formatValue ? formatValue(getValue(...data)) : getValue(...data)),
    );
    const attributes = { "data-scan": scan.scan, title: scan.scan, "aria-selected": String(scan === this.selected), onmousedown: () => this.onSelect(scan) };
    return createElement("tr", attributes, createElement("td", {}, thumbnail && createSliceFigure(thumbnail, getOutlineStyleByLabel(data[1], findings))), cells);
  }
}
