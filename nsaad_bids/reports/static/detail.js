// The selected scan: its thumbnails, findings and ratings.

import { createButton, createElement, query, setChildren } from "#dom";
import { formatCount, formatNumber, formatPValue, formatVolume } from "#format";
import { MARKS, canRate, createReviewTag, formatDecision, getOutlineStyle, isInMask, isRated } from "#ratings";

const STALE_RATING_NOTICES = {
  lapsed: "The mask has changed since it was rated. Rate it again.",
  edited: "The mask was edited after it was rated. It is kept.",
};

export const getOutlineStyleByLabel = (state, findings) => (label) => getOutlineStyle(state, findings.find((finding) => finding.label === label) ?? { label });

/** `getStyle(label)` returns the CSS class of each outline. */
export function createSliceFigure({ source, width, height, ends, outlines }, getStyle) {
  const paths = Object.entries(outlines).map(([label, d]) => createElement("path", { d, class: `outline ${getStyle(Number(label))}` }));
  const image = createElement("image", { href: source, width, height });
  return createElement(
    "figure",
    { class: "slice" },
    createElement("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Slice of the brain" }, image, paths),
    [...ends].map((letter) => createElement("span", { class: "edge-label" }, letter)),
  );
}

function createFindingCard(scan, state, finding, onToggle) {
  const { label, candidate, picture, side, volume_ml: volumeMl, p_value: pValue, region } = finding;
  const isIncluded = isInMask(state, finding);
  const style = getOutlineStyle(state, finding);
  const title = candidate ? (isIncluded ? "Added" : "Candidate") : isIncluded ? (scan.edited ? "Lesion" : "Finding") : "Dropped";
  const onclick = ({ target, detail }) => {
    // The card is rebuilt. It gets the focus back only if the keyboard pressed it, so that Enter cannot undo a click.
    const isKeyboardPress = detail === 0 && target === document.activeElement;
    onToggle(finding);
    if (isKeyboardPress) query(`#detail [data-label="${label}"]`).focus();
  };
  return createElement(
    "button",
    { class: "card", "data-label": label, "data-included": String(isIncluded), onclick, title: `${region}. Click to ${isIncluded ? "drop" : "add"} it.` },
    picture && createSliceFigure(picture, () => style),
    createElement("b", {}, createElement("i", { class: `swatch ${style}` }), title, " ", createElement(label < 10 ? "kbd" : "span", {}, label)),
    createElement("span", {}, `${side}, ${formatVolume(volumeMl)} ml`, pValue != null && `, p ${formatPValue(pValue)}`),
    createElement("span", {}, region),
  );
}

function formatMetrics(scan, { finding_count: findingCount, volume_ml: volumeMl }) {
  if (scan.status !== "ok") return `Not examined: ${scan.reason}.`;
  return [
    findingCount ? `${formatCount(findingCount, scan.edited ? "lesion" : "finding")}, ${formatVolume(volumeMl)} ml` : "No finding",
    scan.edited && `edited${scan.edited_by ? ` by ${scan.edited_by}` : ""}`,
    scan.p_value != null && `p = ${formatPValue(scan.p_value)}`,
    scan.match != null && `match ${formatNumber(scan.match, 2)}`,
    scan.truth_ml != null && `truth ${formatVolume(scan.truth_ml)} ml`,
    scan.dice != null && `Dice ${formatNumber(scan.dice, 2)}`,
  ].filter(Boolean).join(" · ");
}

function formatRating(rating) {
  return `${rating.rater}: ${formatDecision(rating)}${rating.settles ? " (settles a dispute)" : ""}`;
}

function createDisputeNotice({ ratings }, onSettle) {
  const rows = ratings.map((rating) =>
    createElement("li", {}, createElement("span", { title: rating.marked_at }, formatRating(rating)), createButton("Settle with this", () => onSettle(rating))),
  );
  return createElement("div", { class: "notice error dispute" }, "The raters disagree. The scan is left out until the dispute is settled.", createElement("ul", {}, rows));
}

export function renderRatingButtons(root, store, scan, onRate) {
  const ownMark = scan && store.getState(scan).ownRating?.mark;
  const buttons = Object.entries(MARKS).map(([mark, { action, key }]) => {
    const attributes = { "data-mark": mark, disabled: !canRate(scan, mark), "aria-pressed": String(mark === ownMark) };
    return createButton([`${action} `, createElement("kbd", {}, key.toUpperCase())], () => onRate(mark), attributes);
  });
  setChildren(root, buttons);
}

export function renderDetail(store, scan, actions, onChange) {
  if (!scan) return setChildren(query("#detail"), createElement("p", { class: "muted" }, "No scan matches the filter."));
  const state = store.getState(scan);
  const { findings = [], overview = [] } = store.getDetails(scan) ?? {};
  const toggleFinding = (finding) => {
    store.toggleFinding(scan, finding);
    onChange();
  };
  const settleDispute = (rating) => {
    store.settleDispute(scan, rating);
    onChange();
  };
  const notices = [STALE_RATING_NOTICES[state.review], scan.qc_warnings.join(" ")];
  const link = scan.page && createElement("a", { href: `${encodeURIComponent(scan.page)}#${encodeURIComponent(scan.scan)}`, target: "_blank" }, "Subject's page");
  const isDisputed = state.review === "disputed";
  setChildren(
    query("#detail"),
    createElement("header", {}, createElement("h3", {}, scan.scan), createReviewTag(state), link, actions),
    createElement("p", { class: "lead" }, [formatMetrics(scan, store.getFinalMetrics(scan)), ...(isDisputed || !isRated(state) ? [] : state.ratings.map((rating) => formatRating(rating === state.ownRating && !store.raterName ? { ...rating, rater: "You" } : rating)))].join(" · ")),
    isDisputed && createDisputeNotice(state, settleDispute),
    notices.filter(Boolean).map((text) => createElement("p", { class: "notice" }, text)),
    overview.length > 0 && createElement("div", { class: "strip" }, overview.map((image) => createSliceFigure(image, getOutlineStyleByLabel(state, findings)))),
    createElement("div", { class: "cards" }, findings.map((finding) => createFindingCard(scan, state, finding, toggleFinding))),
  );
}
