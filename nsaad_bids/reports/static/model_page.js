// Entry point of the model's report: draws the calibration curve.

import { createChart, createLinearAxis, createLogAxis } from "#charts";
import { createElement, query, readJsonElement } from "#dom";

const { steps, rate } = readJsonElement("#calibration-data");
const scoreAxis = createLinearAxis("Score", steps[0][0], steps.at(-1)[0]);
const pValueAxis = createLogAxis("p-value", Math.min(rate, steps.at(-1)[1]), 1);

query("#calibration").append(
  createChart(scoreAxis, pValueAxis, (toX, toY) => {
    const [left, right] = [toX(scoreAxis.ticks[0]), toX(scoreAxis.ticks.at(-1))];
    const stepPath = steps.map(([score, pValue]) => `H${toX(score)}V${toY(pValue)}`).join("");
    return [
      createElement("path", { class: "limit", d: `M${left} ${toY(rate)}H${right}` }),
      createElement("text", { x: left + 6, y: toY(rate) - 6 }, `false-alarm rate ${rate}`),
      createElement("path", { class: "curve", d: `M${left} ${toY(1)}${stepPath}H${right}` }),
      ...steps.map(([score, pValue]) => createElement("circle", { cx: toX(score), cy: toY(pValue), r: 2.5 })),
    ];
  }),
);
