// The review page's selection and keyboard shortcuts, shared by the static and the served page.

import { renderDetail, renderRatingButtons } from "#detail";
import { addKeyHandler, query, queryAll } from "#dom";
import { initializeGroups } from "#groups";
import { ScanList } from "#list";
import { MARKS, canRate, isRated } from "#ratings";

const NAVIGATION_STEPS = { ArrowDown: 1, ArrowUp: -1, j: 1, k: -1 };

export class ReviewPage {
  /**
   * @param {RatingStore} store
   * @param {object} options `openScan(scan)` handles Enter, `keyActions` adds shortcuts, `onRender` follows each
   *   render, and `createActions(scan)` returns more controls for the scan's heading.
   */
  constructor(store, options) {
    Object.assign(this, { store, options });
    this.list = new ScanList(store, (scan) => this.selectScan(scan));
    this.renderGroups = initializeGroups(store, (scan) => this.revealScan(scan));
    this.#bindControls();
    store.addEventListener("change", () => this.render());
    addKeyHandler((key, event) => this.#handleKey(key, event));
    this.applyFilter();
    const linked = store.scans.find(({ scan }) => `#${encodeURIComponent(scan)}` === location.hash);
    if (linked) this.selectScan(linked);
  }

  get selected() {
    return this.list.selected;
  }

  selectScan(scan) {
    if (scan !== this.selected) query("#detail").scrollTop = 0;
    this.list.selected = scan;
    this.list.scrollToSelected();
    this.render();
  }

  moveSelection(rowCount) {
    const { visibleScans } = this.list;
    const index = visibleScans.indexOf(this.selected) + rowCount;
    this.selectScan(visibleScans[Math.max(0, Math.min(visibleScans.length - 1, index))]);
  }

  applyFilter() {
    this.list.filterAndSort();
    this.selectScan(this.list.visibleScans.includes(this.selected) ? this.selected : this.list.visibleScans[0]);
  }

  revealScan(scan) {
    query("#search").value = "";
    query("#show").selectedIndex = 0;
    this.list.filterAndSort();
    this.selectScan(scan);
    scrollTo(0, 0);
  }

  rateSelected(mark) {
    if (!canRate(this.selected, mark)) return;
    const isWithdrawal = mark === "unreviewed";
    if (!isWithdrawal || this.store.getState(this.selected).ownRating) this.store.rateScan(this.selected, mark);
    this.moveSelection(isWithdrawal ? 0 : 1);
  }

  askForRaterName() {
    query("#rater-dialog input").value = "";
    query("#rater-dialog").showModal();
  }

  render() {
    const { store, selected, options } = this;
    options.onRender?.();
    // Behind the editor, rendering would request new thumbnails after each edit.
    if (!query("#review").checkVisibility()) return;
    this.list.render();
    renderDetail(store, selected, options.createActions?.(selected), () => this.render());
    renderRatingButtons(query("#actions"), store, selected, (mark) => this.rateSelected(mark));
    const ratable = store.scans.filter((scan) => canRate(scan));
    const ratedCount = ratable.filter((scan) => isRated(store.getState(scan))).length;
    query("#progress").textContent = `${ratedCount.toLocaleString("en")} of ${ratable.length.toLocaleString("en")} rated`;
    if (query("#rater") !== document.activeElement) query("#rater").value = store.raterName;
  }

  #handleKey(key, event) {
    const { keyActions = {}, openScan } = this.options;
    // No key rates a scan that is out of view, and a key that is held down rates only one.
    const isOutOfView = query("#detail").getBoundingClientRect().bottom < innerHeight / 3;
    if ((isOutOfView && !(key in keyActions)) || (event.repeat && !(key in NAVIGATION_STEPS))) return false;
    const mark = Object.keys(MARKS).find((name) => MARKS[name].key === key);
    if (key in keyActions) keyActions[key]();
    else if (key in NAVIGATION_STEPS) this.moveSelection(NAVIGATION_STEPS[key]);
    else if (mark) this.rateSelected(mark);
    else if (/^[1-9]$/.test(key)) this.#toggleFinding(key);
    else if (key === "o") query("#outlines").click();
    else if (key === "/") query("#search").focus();
    else if (key === "Enter" && this.selected && !event.target.matches("a, button, summary")) openScan(this.selected);
    else return false;
    return true;
  }

  #toggleFinding(label) {
    query("#rows").focus();
    query(`#detail [data-label="${label}"]`)?.click();
  }

  #bindControls() {
    const focusList = () => query("#rows").focus({ preventScroll: true });
    query("#search").oninput = query("#show").onchange = () => this.applyFilter();
    for (const field of queryAll("#search, #rater, #show")) {
      field.addEventListener("keydown", (event) => {
        if (event.key !== "Enter" && event.key !== "Escape") return;
        event.preventDefault();
        if (event.key === "Escape" && field.id === "search") {
          field.value = "";
          this.applyFilter();
        }
        focusList();
      });
    }
    // After a mouse click, the next key must act on the scan and not on the control that was clicked.
    query("#show").onpointerdown = () => query("#show").addEventListener("change", focusList, { once: true });
    document.addEventListener("click", ({ detail, target }) => detail > 0 && target.closest("button")?.blur());

    const setRaterName = (name) => {
      this.store.setRaterName(name);
      this.render();
    };
    query("#rater").oninput = ({ target }) => setRaterName(target.value);
    query("#rater-dialog form").onsubmit = () => setRaterName(query("#rater-dialog input").value.trim());
    query("#rater-dialog").addEventListener("close", focusList);
  }
}
