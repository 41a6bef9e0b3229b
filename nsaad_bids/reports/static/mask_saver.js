// Saves the mask after each gesture, one request at a time. Until the server confirms it, a draft is in localStorage.

import { encodeRuns } from "#grid";
import { readStoredValue, writeStoredValue } from "#ratings";
import { HTTP_CONFLICT, POLL_INTERVAL_MS, getScanPath, sendRequest } from "#server_store";

const getDraftKey = (store, scan) => store.getStorageKey(`draft ${scan.scan} ${store.rater}`);

/** Return the rater's unsaved { runs, expected_checksum, input_checksum }, or null. */
export function readDraft(store, scan) {
  const draft = readStoredValue(getDraftKey(store, scan));
  return draft?.input_checksum === scan.input_checksum ? draft : null;
}

export class MaskSaver {
  /** One of "saved", "saving", "failed" and "conflict". */
  status = "saved";
  errorMessage = "";
  isDraftStored = true;
  #unsavedRuns = null;
  #request = null;
  #retryTimer = null;

  /** `expectedChecksum` identifies the mask that the edits are based on. The server refuses to replace any other. */
  constructor(store, scan, expectedChecksum, onStatusChange) {
    Object.assign(this, { store, scan, expectedChecksum, onStatusChange, draftKey: getDraftKey(store, scan) });
  }

  get hasUnsavedEdits() {
    return this.#unsavedRuns !== null;
  }

  /** Whether someone else has replaced the mask that is displayed. */
  get isOutdated() {
    return this.status === "conflict" || (this.status === "saved" && this.scan.mask_checksum !== this.expectedChecksum);
  }

  saveVoxels(voxels) {
    this.#unsavedRuns = encodeRuns(voxels);
    this.#writeDraft();
    if (this.status !== "conflict") this.flush();
  }

  /** Send the unsaved edits. Resolve to whether all are saved. */
  async flush() {
    if (this.status !== "conflict") await (this.#request ??= this.#sendEdits().finally(() => (this.#request = null)));
    return !this.hasUnsavedEdits;
  }

  /** Resolve a conflict in favour of this rater. The server archives the other rater's mask. */
  replaceOtherMask() {
    this.expectedChecksum = this.scan.mask_checksum;
    this.status = "saving";
    this.#writeDraft();
    return this.flush();
  }

  /** Resolve a conflict in favour of the other rater. The refused request makes the server archive this mask. */
  async archiveEdits() {
    await this.#sendEdits();
    return this.status !== "failed";
  }

  discardEdits() {
    clearTimeout(this.#retryTimer);
    this.#unsavedRuns = null;
    this.#writeDraft();
  }

  #buildDraft() {
    return this.#unsavedRuns && { runs: this.#unsavedRuns, expected_checksum: this.expectedChecksum, input_checksum: this.scan.input_checksum };
  }

  #writeDraft() {
    this.isDraftStored = writeStoredValue(this.draftKey, this.#buildDraft());
  }

  #setStatus(status) {
    this.status = status;
    this.onStatusChange();
  }

  async #sendEdits() {
    clearTimeout(this.#retryTimer);
    try {
      while (this.hasUnsavedEdits) {
        if (this.status !== "failed") this.#setStatus("saving");
        const draft = this.#buildDraft();
        const entry = await sendRequest(getScanPath(this.scan, "mask"), "PUT", { ...draft, rater: this.store.rater });
        this.store.updateScan(entry);
        this.expectedChecksum = entry.mask_checksum;
        if (this.#unsavedRuns === draft.runs) this.#unsavedRuns = null;
        this.#writeDraft();
      }
      this.#setStatus("saved");
    } catch (error) {
      this.errorMessage = error.message;
      if (error.scan) this.store.updateScan(error.scan);
      if (error.status !== HTTP_CONFLICT) this.#retryTimer = setTimeout(() => this.flush(), POLL_INTERVAL_MS);
      this.#setStatus(error.status === HTTP_CONFLICT ? "conflict" : "failed");
    }
  }
}
