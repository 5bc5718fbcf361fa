// Write numbers, sizes and times for people. A missing value is a dash.

import { language, t } from "./i18n.js";

const orDash = (write) => (value) => (Number.isFinite(value) ? write(value) : "–");

export const count = orDash((value) => value.toLocaleString(language));
export const decimal = orDash((value) => (Number.isInteger(value) ? count(value) : value.toPrecision(4)));
export const percent = orDash((value) => `${(100 * value).toFixed(1)}%`);
export const moment = orDash((seconds) =>
  new Date(1000 * seconds).toLocaleString(language, { dateStyle: "medium", timeStyle: "short" }),
);

export const size = orDash((bytes) => {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
  return bytes >= 2 ** 20 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${Math.ceil(bytes / 2 ** 10)} KiB`;
});

export const duration = orDash((seconds) => {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return t("{0} s", Math.round(seconds));
  return minutes < 60 ? t("{0} min", minutes) : t("{0} h {1} min", Math.floor(minutes / 60), minutes % 60);
});

/** The last part of a path or of a model's name. */
export const baseName = (path) =>
  String(path ?? "")
    .split(/[/\\]/)
    .filter(Boolean)
    .at(-1) ?? "";
export const stem = (path) => baseName(path).replace(/(\.\w+)?\.gz$|\.\w+$/, "");
