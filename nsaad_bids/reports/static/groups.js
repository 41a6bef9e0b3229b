// The cohort's statistics and charts, grouped by a column of --report-columns. They count applied ratings only.

import { createChart, createLinearAxis, createLogAxis } from "#charts";
import { createElement, query, setChildren } from "#dom";
import { compareNaturally, formatNumber, formatVolume } from "#format";

const GROUP_COLORS = ["#17607d", "#d9730d", "#2f8f5b", "#b0408f", "#7a63c9", "#a38a00", "#c23b32", "#4aa3d8"];
const MAX_GROUP_COUNT = 40;
// A numeric column with more distinct values, such as age, is binned at its quartiles.
const MAX_NUMERIC_CATEGORIES = 8;

export const getGroupColumns = (scans) => [...new Set(scans.flatMap((scan) => Object.keys(scan.groups)))];
export const getGroupValue = (scan, column) => (Object.hasOwn(scan.groups, column) && scan.groups[column]) || "n/a";

const getColorStyle = (groupIndex) => `--line: ${GROUP_COLORS[groupIndex] ?? "#8b949e"}`;
const sortNumbers = (values) => values.toSorted((first, second) => first - second);
const computeMean = (values) => (values.length ? values.reduce((sum, value) => sum + value) / values.length : null);

function computeQuantile(sorted, fraction) {
  const rank = (sorted.length - 1) * fraction;
  const lower = Math.floor(rank);
  return sorted.length ? sorted[lower] + (rank - lower) * (sorted[Math.ceil(rank)] - sorted[lower]) : null;
}

/** Return a function from a cell to the name of its quartile bin. */
function createQuartileBinner(cells) {
  const numbers = sortNumbers(cells.map(Number));
  const edges = [0, 1, 2, 3, 4].map((quartile) => numbers[Math.floor(((numbers.length - 1) * quartile) / 4)]);
  const names = edges.map((edge, bin) => `${bin > 1 ? numbers.find((number) => number > edges[bin - 1]) : edges[0]} to ${edge}`);
  return (cell) => names[edges.findIndex((edge, bin) => bin > 0 && Number(cell) <= edge)] ?? "n/a";
}

/** Return [name, scans] pairs. */
function groupScans(allScans, column) {
  const scans = allScans.filter((scan) => scan.included || (scan.status !== "ok" && scan.consensus.review !== "rejected"));
  const cells = scans.map((scan) => getGroupValue(scan, column)).filter((cell) => cell !== "n/a");
  const isContinuous = new Set(cells).size > MAX_NUMERIC_CATEGORIES && cells.every((cell) => Number.isFinite(Number(cell)));
  const getGroupName = isContinuous ? createQuartileBinner(cells) : (cell) => (column ? cell : "All");
  const groups = [...Map.groupBy(scans, (scan) => getGroupName(getGroupValue(scan, column)))];
  const remainder = groups.sort((first, second) => second[1].length - first[1].length).splice(MAX_GROUP_COUNT).flatMap(([, members]) => members);
  return [...groups.sort((first, second) => compareNaturally(first[0], second[0])), ...(remainder.length ? [["All others", remainder]] : [])];
}

function computeGroupStatistics(scans, hasGroundTruth) {
  const examined = scans.filter((scan) => scan.included);
  const scored = scans.filter((scan) => scan.dice != null);
  const volumes = sortNumbers(examined.map((scan) => scan.volume_ml).filter(Boolean));
  const [lower, median, upper] = [0.25, 0.5, 0.75].map((fraction) => formatVolume(computeQuantile(volumes, fraction)));
  return {
    Scans: scans.length,
    "Not examined": scans.length - examined.length,
    "With findings": examined.length ? `${volumes.length} (${formatNumber((100 * volumes.length) / examined.length, 0)}%)` : "–",
    "Median ml (quartiles)": volumes.length ? `${median} (${lower}–${upper})` : "–",
    "Mean match": formatNumber(computeMean(examined.map((scan) => scan.match)), 2),
    ...(hasGroundTruth && {
      Detected: `${scored.filter((scan) => scan.detected).length} of ${scored.length}`,
      "Mean Dice": formatNumber(computeMean(scored.map((scan) => scan.dice)), 2),
    }),
  };
}

const CHARTS = [
  { title: "Dice against true volume", xTitle: "True volume (ml)", xKey: "truth_ml", yKey: "dice", createYAxis: () => createLinearAxis("Dice", 0, 1) },
  {
    title: "Registration against volume found",
    xTitle: "Mask volume (ml)",
    xKey: "volume_ml",
    yKey: "match",
    createYAxis: (min) => createLinearAxis("Match to the template", Math.min(min, 0.5), 1),
  },
];

/** Plot one point for each scan whose volume is above zero. */
function createVolumeChart({ title, xTitle, xKey, yKey, createYAxis }, groups, onClick) {
  const points = groups
    .flatMap(([, scans], groupIndex) => scans.map((scan) => ({ scan, groupIndex, x: scan[xKey], y: scan[yKey] })))
    .filter(({ x, y }) => x > 0 && y != null);
  if (!points.length) return null;
  const [xValues, yValues] = ["x", "y"].map((key) => sortNumbers(points.map((point) => point[key])));
  const radius = points.length > 200 ? 2.5 : 4.5;
  const chart = createChart(createLogAxis(xTitle, xValues[0], xValues.at(-1)), createYAxis(yValues[0]), (toX, toY) =>
    points.map(({ scan, groupIndex, x, y }) =>
      createElement("circle", { cx: toX(x), cy: toY(y), r: radius, style: getColorStyle(groupIndex), onclick: () => onClick(scan) }, createElement("title", {}, scan.scan)),
    ),
  );
  return createElement("section", {}, createElement("h4", {}, title), chart);
}

function renderGroups(scans, onClick) {
  const column = query("#group").value;
  const groups = groupScans(scans, column);
  const hasGroundTruth = scans.some((scan) => scan.truth_ml != null);
  const createCells = (tag, cells) => cells.map((cell) => createElement(tag, { class: "number" }, cell));
  const rows = groups.map(([name, members], groupIndex) => {
    const nameCell = createElement("td", {}, createElement("i", { class: "swatch", style: getColorStyle(groupIndex) }), name);
    return createElement("tr", {}, nameCell, createCells("td", Object.values(computeGroupStatistics(members, hasGroundTruth))));
  });
  const headings = createElement("tr", {}, createElement("th", {}, column), createCells("th", Object.keys(computeGroupStatistics([], hasGroundTruth))));
  setChildren(query("#groups"), createElement("thead", {}, headings), createElement("tbody", {}, rows));
  setChildren(query("#charts"), CHARTS.map((chart) => createVolumeChart(chart, groups, onClick)));
}

/** Render the statistics, and return a function that renders them again. `onClick(scan)` handles a chart's points. */
export function initializeGroups({ scans }, onClick) {
  const columns = getGroupColumns(scans);
  const render = () => renderGroups(scans, onClick);
  const options = columns.map((value) => createElement("option", { value }, `By ${value}`));
  setChildren(query("#group"), createElement("option", { value: "" }, "Not grouped"), options);
  Object.assign(query("#group"), { hidden: !columns.length, onchange: render });
  render();
  return render;
}
