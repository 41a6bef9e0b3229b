// Number formats. They match those of formatting.py.

export const formatNumber = (value, decimals) => (value == null ? "–" : value.toFixed(decimals));
export const formatVolume = (ml) => (ml > 0 && ml < 1 ? String(Number(ml.toPrecision(2))) : formatNumber(ml, 1));
export const formatPValue = (p) => (p > 0 && p < 0.001 ? p.toPrecision(1) : formatNumber(p, 3));
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Compare strings with their digit sequences as numbers, so that sub-2 precedes sub-10. */
export const compareNaturally = new Intl.Collator("en", { numeric: true }).compare;
