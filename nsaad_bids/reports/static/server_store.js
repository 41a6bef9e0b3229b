// The served page's store: sends each rating to the review server, and polls it for other raters' changes.

import { RatingStore, readStoredValue, writeStoredValue } from "#ratings";

export const POLL_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 60_000;
export const HTTP_CONFLICT = 409;

export class RequestError extends Error {
  /** `status` is 0 if there was no response. `scan` is the scan's current entry, which accompanies a conflict. */
  constructor(message, status, scan) {
    super(message);
    Object.assign(this, { status, scan });
  }
}

/** Send a request below the page's own address, which holds the token. Throws RequestError. */
export async function sendRequest(path, method = "GET", body = undefined) {
  const options = { method, body: JSON.stringify(body), headers: body && { "Content-Type": "application/json" }, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
  let response, content;
  try {
    response = await fetch(`api/${path}`, options);
    content = await (response.headers.get("Content-Type") === "application/json" ? response.json() : response.arrayBuffer());
  } catch {
    throw new RequestError("the review server does not respond", 0);
  }
  if (!response.ok) throw new RequestError(content.error ?? response.statusText, response.status, content.scan);
  return content;
}

export const getScanPath = (scan, resource) => `scans/${encodeURIComponent(scan.scan)}/${resource}`;

export class ServerStore extends RatingStore {
  /** Messages about lost connections and refused ratings, by cause. */
  errors = new Map();
  #details = new Map();
  #isSending = false;
  #isRenderScheduled = false;

  constructor(scans, { directory_id: directoryId, version }) {
    super(scans);
    Object.assign(this, { directoryId, version, scansByName: new Map(scans.map((scan) => [scan.scan, scan])) });
    this.raterName = readStoredValue(this.getStorageKey("rater")) ?? "";
    // Ratings wait in localStorage until the server confirms them, so that they outlive this page and that server.
    const storedRatings = scans.map(({ scan }) => [scan, readStoredValue(this.getStorageKey(`rating ${scan}`))]);
    this.pendingRatings = new Map(storedRatings.filter(([, rating]) => rating));
    this.#sendPendingRatings();
    setTimeout(() => this.#poll(), POLL_INTERVAL_MS);
  }

  /** The key names the output directory and not the address, whose token changes at each start. */
  getStorageKey(name) {
    return `nsaad-bids review ${this.directoryId} ${name}`;
  }

  get rater() {
    return this.raterName.trim().replace(/\s+/g, " ");
  }

  setRaterName(name) {
    this.raterName = name;
    writeStoredValue(this.getStorageKey("rater"), name);
  }

  getLocalRating(scan) {
    return this.pendingRatings.get(scan.scan);
  }

  saveRating(scan, rating) {
    this.errors.delete("conflict");
    this.#setPendingRating(scan.scan, { ...rating, rater: this.rater });
    this.#sendPendingRatings();
  }

  /** Return the scan's findings and thumbnails, or null while they load. */
  getDetails(scan) {
    if (scan.status !== "ok") return null;
    const key = `${scan.scan} ${scan.mask_checksum} ${scan.outlines_checksum}`;
    if (!this.#details.has(key)) {
      this.#details.set(key, null);
      sendRequest(getScanPath(scan, "details")).then(
        (details) => {
          this.#details.set(key, details);
          this.#scheduleChange();
        },
        () => setTimeout(() => this.#details.delete(key), POLL_INTERVAL_MS),
      );
    }
    return this.#details.get(key);
  }

  /** Merge an entry from the server, unless a later one has arrived first. */
  updateScan(entry) {
    const scan = this.scansByName.get(entry.scan);
    if (scan && entry.version >= scan.version) Object.assign(scan, entry);
  }

  #scheduleChange() {
    if (this.#isRenderScheduled) return;
    this.#isRenderScheduled = true;
    requestAnimationFrame(() => {
      this.#isRenderScheduled = false;
      this.notifyChange();
    });
  }

  #setPendingRating(name, rating) {
    if (rating) this.pendingRatings.set(name, rating);
    else this.pendingRatings.delete(name);
    writeStoredValue(this.getStorageKey(`rating ${name}`), rating);
  }

  async #sendPendingRatings() {
    if (this.#isSending || !this.pendingRatings.size) return;
    this.#isSending = true;
    try {
      while (this.pendingRatings.size) await this.#sendRating(...this.pendingRatings.entries().next().value);
      this.errors.delete("rating");
    } catch (error) {
      this.errors.set("rating", `Not saved: ${error.message}. This browser keeps your ratings, and tries again.`);
    }
    this.#isSending = false;
    this.notifyChange();
  }

  async #sendRating(name, rating) {
    try {
      this.updateScan(await sendRequest(getScanPath({ scan: name }, "ratings"), "POST", rating));
    } catch (error) {
      // Only these two statuses are final: sending the same rating again cannot succeed.
      if (error.status !== HTTP_CONFLICT && error.status !== 400) throw error;
      if (error.scan) this.updateScan(error.scan);
      this.errors.set("conflict", `Your rating of ${name} was not saved: ${error.scan ? "its mask has changed. Rate it again" : error.message}.`);
    }
    if (this.pendingRatings.get(name) === rating) this.#setPendingRating(name, null);
  }

  async #poll() {
    const previousErrors = String([...this.errors]);
    let changedCount = 0;
    try {
      const { version, scans, summary_error: summaryError } = await sendRequest(`scans?since=${this.version}`);
      this.version = version;
      for (const entry of scans) this.updateScan(entry);
      changedCount = scans.length;
      this.errors.delete("connection");
      if (summaryError) this.errors.set("summary", `Your work is saved, but the tables could not be updated: ${summaryError}`);
      else this.errors.delete("summary");
      await this.#sendPendingRatings();
    } catch (error) {
      this.errors.set("connection", `No connection: ${error.message}. If the server was restarted, open its new address in this browser.`);
    }
    if (changedCount) this.dispatchEvent(new Event("scanschange"));
    if (changedCount || String([...this.errors]) !== previousErrors) this.notifyChange();
    setTimeout(() => this.#poll(), POLL_INTERVAL_MS);
  }
}
