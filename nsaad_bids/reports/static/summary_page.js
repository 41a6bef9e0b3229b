// Entry point of the self-contained review page. Ratings stay in localStorage until they are saved as a TSV file.

import { createElement, query, readJsonElement } from "#dom";
import { RatingStore, readStoredValue, writeStoredValue } from "#ratings";
import { ReviewPage } from "#review";

// These columns and the localStorage keys are released formats.
const RATING_COLUMNS = ["scan", "rater", "mark", "dropped", "added", "marked_at", "mask_checksum", "outlines_checksum", "input_checksum", "settles"];
const getStorageKey = (name) => `nsaad-bids ${location.pathname} ${name}`;

function formatTsvCell(value) {
  let text = [value].flat().join(" ").replace(/\s+/g, " ").trim() || "n/a";
  // A spreadsheet would evaluate the cell as a formula.
  if (/^[=+\-@]/.test(text)) text = `'${text}`;
  return text.includes('"') ? `"${text.replaceAll('"', '""')}"` : text;
}

class BrowserStore extends RatingStore {
  #detailsByScan = new Map();

  constructor(scans) {
    super(scans);
    this.readStorage();
  }

  readStorage() {
    this.raterName = readStoredValue(getStorageKey("rater")) ?? "";
    this.localRatings = new Map(this.scans.map(({ scan }) => [scan, readStoredValue(getStorageKey(scan))]).filter(([, rating]) => rating));
  }

  /** `summary --review` names an anonymous rater after the file. */
  get rater() {
    return this.raterName.trim() || "review.tsv";
  }

  setRaterName(name) {
    this.raterName = name;
    this.#writeStorage("rater", name);
  }

  getLocalRating(scan) {
    const rating = this.localRatings.get(scan.scan);
    return rating && { ...rating, rater: this.rater };
  }

  saveRating(scan, rating) {
    this.localRatings.set(scan.scan, rating);
    this.#writeStorage(scan.scan, rating);
  }

  clearRatings() {
    for (const name of this.localRatings.keys()) this.#writeStorage(name, null);
    this.localRatings.clear();
    this.setRaterName("");
  }

  /** A scan's thumbnails are parsed only when they are displayed. */
  getDetails(scan) {
    if (!this.#detailsByScan.has(scan)) this.#detailsByScan.set(scan, readJsonElement(`#details-${this.scans.indexOf(scan)}`));
    return this.#detailsByScan.get(scan);
  }

  downloadRatings() {
    if (!this.localRatings.size) return;
    const rows = [...this.localRatings].map(([scan, rating]) => ({ ...rating, scan, rater: this.raterName }));
    const lines = [RATING_COLUMNS, ...rows.map((row) => RATING_COLUMNS.map((column) => formatTsvCell(row[column])))];
    const file = new Blob(lines.map((cells) => `${cells.join("\t")}\n`), { type: "text/tab-separated-values" });
    const name = ["review", this.raterName.replace(/[^\p{L}\p{N}]/gu, "")].filter(Boolean).join("_");
    createElement("a", { href: URL.createObjectURL(file), download: `${name}.tsv` }).click();
  }

  #writeStorage(name, value) {
    if (!writeStoredValue(getStorageKey(name), value)) query("#storage-error").hidden = false;
  }
}

const store = new BrowserStore(readJsonElement("#scans"));
const page = new ReviewPage(store, {
  openScan: () => query("#detail header a")?.click(),
  keyActions: { s: () => store.downloadRatings() },
  onRender: () => (query("#save").disabled = !store.localRatings.size),
});

query("#save").onclick = () => store.downloadRatings();
query("#clear").onclick = () => {
  if (!confirm("Clear the rater's name and every rating that this browser holds for this page?")) return;
  store.clearRatings();
  page.applyFilter();
  page.askForRaterName();
};
// Another tab has rated a scan.
addEventListener("storage", () => {
  store.readStorage();
  store.notifyChange();
});
