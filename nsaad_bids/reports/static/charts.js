// Scatter charts in SVG. An axis is { title, ticks, normalize(value) }, where normalize maps its range to 0..1.

import { createElement } from "#dom";

const LAYOUT = { width: 520, height: 280, left: 52, right: 20, top: 12, bottom: 42 };

export function createLinearAxis(title, min, max) {
  const minStep = (max - min || 1) / 6;
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= minStep) * power;
  const firstTick = Math.floor(min / step);
  const intervalCount = Math.max(Math.ceil(max / step) - firstTick, 1);
  const ticks = Array.from({ length: intervalCount + 1 }, (_, index) => Number(((firstTick + index) * step).toPrecision(6)));
  return { title, ticks, normalize: (value) => (value / step - firstTick) / intervalCount };
}

export function createLogAxis(title, min, max) {
  const factors = max / min > 200 ? [1] : [1, 2, 5];
  const allTicks = Array.from({ length: 16 }, (_, index) => factors.map((factor) => Number(`${factor}e${index - 8}`))).flat();
  const ticks = allTicks.filter((_, index) => allTicks[index + 1] >= min && allTicks[index - 1] < max);
  return { title, ticks, normalize: (value) => Math.log(value / ticks[0]) / Math.log(ticks.at(-1) / ticks[0]) };
}

/** `createSeries(toX, toY)` returns the data elements, given the functions from values to SVG coordinates. */
export function createChart(xAxis, yAxis, createSeries) {
  const { width, height, left, right, top, bottom } = LAYOUT;
  const toX = (value) => left + xAxis.normalize(value) * (width - left - right);
  const toY = (value) => height - bottom - yAxis.normalize(value) * (height - top - bottom);
  const createText = (content, attributes) => createElement("text", { "text-anchor": "middle", ...attributes }, String(content));
  return createElement(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yAxis.title} against ${xAxis.title}` },
    yAxis.ticks.map((tick) => createElement("line", { x1: left, x2: width - right, y1: toY(tick), y2: toY(tick) })),
    yAxis.ticks.map((tick) => createText(tick, { x: left - 8, y: toY(tick) + 4, "text-anchor": "end" })),
    xAxis.ticks.map((tick) => createText(tick, { x: toX(tick), y: height - bottom + 18 })),
    createText(xAxis.title, { x: (left + width - right) / 2, y: height - 4 }),
    createText(yAxis.title, { transform: `translate(12 ${(top + height - bottom) / 2}) rotate(-90)` }),
    createSeries(toX, toY),
  );
}
