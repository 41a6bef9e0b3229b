// The review state of each scan: the ratings that the output directory holds, and this browser's own.

import { createTag } from "#dom";

/** The values of a rating's `mark`, and their controls. "unreviewed" withdraws the rater's earlier rating. */
export const MARKS = {
  accepted: { key: "a", action: "Accept" },
  edit: { key: "e", action: "To edit" },
  rejected: { key: "r", action: "Reject" },
  unreviewed: { key: "u", action: "Unrate" },
};

const REVIEW_TAGS = {
  accepted: ["accepted", "good"],
  edit: ["to edit", "warn"],
  rejected: ["rejected", "bad"],
  disputed: ["disputed", "bad"],
  edited: ["edited", "info"],
  lapsed: ["lapsed", "warn"],
};

export const isAmended = ({ dropped, added }) => dropped.length + added.length > 0;
export const isRated = ({ review }) => ["accepted", "edit", "rejected", "disputed"].includes(review);
export const isInMask = ({ dropped, added }, { label, candidate }) => (candidate ? added.includes(label) : !dropped.includes(label));
export const getOutlineStyle = (state, finding) => (isInMask(state, finding) ? "finding" : finding.candidate ? "candidate" : "dropped");
export const canRate = (scan, mark) => Boolean(scan?.is_ratable) && (scan.status === "ok" || mark !== "accepted");

export function createReviewTag(state) {
  if (state.review === "unreviewed") return null;
  return state.review === "accepted" && isAmended(state) ? createTag("amended", "good") : createTag(...REVIEW_TAGS[state.review]);
}

export function formatDecision({ mark, dropped, added }) {
  const amendments = [dropped.length && `without ${dropped.join(", ")}`, added.length && `with ${added.join(", ")}`];
  return [REVIEW_TAGS[mark][0], ...amendments.filter(Boolean)].join(" ");
}

const getTime = (rating) => Date.parse(rating.marked_at) || 0;

const isForInput = (rating, scan) => !rating.input_checksum || !scan.input_checksum || rating.input_checksum === scan.input_checksum;

function isCurrent(rating, scan) {
  return rating.mask_checksum === scan.mask_checksum && (!isAmended(rating) || rating.outlines_checksum === scan.outlines_checksum);
}

/** Return each rater's latest rating unless it is a withdrawal, from the last settling one onward. */
function selectEffectiveRatings(ratings) {
  const sortByTime = (unsorted) => [...unsorted].sort((first, second) => getTime(first) - getTime(second));
  const latestByRater = new Map(sortByTime(ratings).map((rating) => [rating.rater, rating]));
  const latest = sortByTime(latestByRater.values()).filter((rating) => rating.mark !== "unreviewed");
  return latest.slice(Math.max(latest.findLastIndex((rating) => rating.settles), 0));
}

/** Predict the result of `compute_consensus` in cohort/ratings.py, for ratings that are not applied yet. */
export function computeConsensus(ratings, scan) {
  const state = { dropped: [], added: [], ratings: selectEffectiveRatings(ratings.filter((rating) => isCurrent(rating, scan))) };
  if (new Set(state.ratings.map(formatDecision)).size > 1) return { ...state, review: "disputed" };
  const [first] = state.ratings;
  if (first) return { ...state, review: first.mark, dropped: first.dropped, added: first.added };
  // Only earlier masks were rated: a rejection still holds, and any other rating has lapsed.
  state.ratings = selectEffectiveRatings(ratings);
  const marks = new Set(state.ratings.map((rating) => rating.mark));
  if (marks.has("rejected")) return { ...state, review: marks.size > 1 ? "disputed" : "rejected" };
  return { ...state, review: !marks.size ? "unreviewed" : scan.edited ? "edited" : "lapsed" };
}

export function readStoredValue(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

/** Store `value` as JSON, or remove the key if it is null. Return whether the browser allowed it. */
export function writeStoredValue(key, value) {
  try {
    if (value === null) localStorage.removeItem(key);
    else localStorage.setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/**
 * The base of the static page's and the served page's stores.
 *
 * A subclass provides `rater`, `getLocalRating(scan)` for a rating that the output directory may not hold yet,
 * `saveRating(scan, rating)` and `getDetails(scan)`. It dispatches "change" when its state changes by itself.
 */
export class RatingStore extends EventTarget {
  constructor(scans) {
    super();
    this.scans = scans;
  }

  notifyChange() {
    this.dispatchEvent(new Event("change"));
  }

  /** Return { review, dropped, added, ratings, ownRating }. In a dispute, the amendments are the rater's own. */
  getState(scan) {
    const local = this.getLocalRating(scan);
    const isApplied = local && scan.rating_history.some((rating) => rating.marked_at === local.marked_at && rating.mark === local.mark);
    const state = local && !isApplied && isForInput(local, scan) ? computeConsensus([...scan.rating_history, local], scan) : scan.consensus;
    const ownRating = isRated(state) ? state.ratings.find((rating) => rating.rater === this.rater) : undefined;
    const { dropped, added } = state.review === "disputed" && ownRating && isCurrent(ownRating, scan) ? ownRating : state;
    return { ...state, dropped, added, ownRating };
  }

  /** Return the `finding_count`, `volume_ml` and `side` of the mask with its amendments. */
  getFinalMetrics(scan) {
    const state = this.getState(scan);
    const hasAppliedAmendments = String(state.dropped) === String(scan.consensus.dropped) && String(state.added) === String(scan.consensus.added);
    const findings = hasAppliedAmendments ? null : this.getDetails(scan)?.findings.filter((finding) => isInMask(state, finding));
    if (!findings) return scan;
    const sides = new Set(findings.map((finding) => finding.side));
    return {
      finding_count: findings.length,
      volume_ml: findings.reduce((sum, finding) => sum + finding.volume_ml, 0),
      side: sides.size > 1 ? "both" : findings[0]?.side,
    };
  }

  /** Accepting a scan keeps the amendments that are displayed, unless `overrides` replaces them. */
  rateScan(scan, mark, overrides = {}) {
    const state = this.getState(scan);
    const { dropped, added } = mark === "accepted" ? state : { dropped: [], added: [] };
    // Later than every rating that the rater has seen, even if this computer's clock is behind.
    const knownTimes = [...scan.rating_history, this.getLocalRating(scan) ?? {}].map(getTime);
    const time = new Date(Math.max(Date.now(), ...knownTimes.map((known) => known + 1)));
    const { mask_checksum, outlines_checksum, input_checksum } = scan;
    // A settlement stays one when its rater revises it, unless someone else has rated the scan since.
    const settles = Boolean(state.ownRating?.settles) && state.ratings.length === 1;
    this.saveRating(scan, { mark, dropped, added, marked_at: time.toISOString(), mask_checksum, outlines_checksum, input_checksum, settles, ...overrides });
  }

  /** Drop a finding or add a candidate, or undo that. The scan is accepted with this amendment. */
  toggleFinding(scan, { label, candidate }) {
    const amendment = candidate ? "added" : "dropped";
    const labels = new Set(this.getState(scan)[amendment]);
    if (!labels.delete(label)) labels.add(label);
    this.rateScan(scan, "accepted", { [amendment]: [...labels].sort((first, second) => first - second) });
  }

  /** Adopt one rater's decision as a rating that overrides all earlier ones. */
  settleDispute(scan, rating) {
    const { dropped, added } = isCurrent(rating, scan) ? rating : { dropped: [], added: [] };
    this.rateScan(scan, rating.mark, { dropped, added, settles: true });
  }
}
