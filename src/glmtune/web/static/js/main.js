// The frame of the page: the five steps, the language switch, and which screen the address shows.

import { connection, refusalsOf } from "./lib/api.js";
import { destroyCharts } from "./lib/charts.js";
import { fill, h, link, refill } from "./lib/dom.js";
import { language, switchLanguage, t } from "./lib/i18n.js";
import { setup } from "./lib/settings.js";
import { button, refusalNotices, waiting } from "./parts/widgets.js";
import { dataScreen } from "./screens/data/screen.js";
import { exportScreen } from "./screens/export.js";
import { planScreen } from "./screens/plan/screen.js";
import { runsScreen } from "./screens/runs/screen.js";
import { tryScreen } from "./screens/try/screen.js";

// A screen is a function of the address's parameters, and of a signal that aborts when the user leaves it.
const SCREENS = new Map([
  ["data", [t("Data"), dataScreen]],
  ["plan", [t("Model and plan"), planScreen]],
  ["runs", [t("Runs"), runsScreen]],
  ["try", [t("Try it"), tryScreen]],
  ["export", [t("Export"), exportScreen]],
]);

const main = document.getElementById("screen");
const steps = [...SCREENS].map(([name, [title]], number) =>
  h("a", { href: link(name) }, h("b", { "aria-hidden": "true" }, number + 1), title),
);
let leaving = new AbortController();

async function showScreen(event) {
  const [, wanted, query] = /^#?([^?]*)\??(.*)$/.exec(location.hash);
  const name = SCREENS.has(wanted) ? wanted : "data";
  const [title, screen] = SCREENS.get(name);
  const focused = document.activeElement.id;
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  for (const step of steps) step.ariaCurrent = step.hash === link(name) ? "page" : null;
  document.title = `${title} · glmtune`;
  destroyCharts(main);
  fill(main, waiting(t("Loading…")));
  const content = await screen(new URLSearchParams(query), signal).catch((error) => refusalNotices(refusalsOf(error)));
  if (signal.aborted) return;
  fill(main, h(".stack", content));
  if (event) (document.getElementById(focused) ?? main.querySelector("h1"))?.focus();
}

connection.addEventListener("change", ({ detail: state }) => {
  const texts = {
    offline: t("glmtune ui is not answering. Your jobs go on. Start it again, and open the address that it prints."),
    expired: t("glmtune ui has been restarted. Open the new address that it printed. Nothing is lost."),
  };
  refill(document.getElementById("connection"), state, () => texts[state]);
});

const otherLanguage = button(language === "zh" ? "English" : "中文", switchLanguage, ".small");
otherLanguage.lang = language === "zh" ? "en" : "zh-CN";
document.documentElement.lang = language === "zh" ? "zh-CN" : "en";
fill(
  document.getElementById("sidebar"),
  h(
    "div",
    h(".brand", h("img", { src: "icon.svg", alt: "" }), "glmtune"),
    h("nav.steps", { "aria-label": t("Steps") }, steps),
    h("small.folder", t("Working folder"), h("br"), h("code", setup.folder)),
    otherLanguage,
  ),
);
history.replaceState(null, "", `/${location.hash}`); // The token is in a cookie now, and need not show in a screenshot.
addEventListener("hashchange", showScreen);
showScreen();
