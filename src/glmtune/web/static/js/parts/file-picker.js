// Upload a data file, or pick one from the working folder.

import { get, refusalsOf, upload } from "../lib/api.js";
import { fill, h, newId } from "../lib/dom.js";
import { size } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { setup } from "../lib/settings.js";
import { button, refusalNotices } from "./widgets.js";

/** A control for `settings`' data. `onPick` is called with the path, or with "" for the choice `noFile`. */
export function filePicker(settings, onPick, noFile = t("No file chosen")) {
  const [status, note, id] = [h(".stack.tight"), h("small"), newId()];
  const menu = h("select", { id, name: "data", onchange: () => pick(menu.value) });
  const chooser = h("input", {
    type: "file",
    hidden: true,
    accept: [...setup.suffixes, ".gz"].join(),
    onchange: () => send(chooser.files),
  });
  let files = [];

  const refuse = (refusals) => fill(status, refusalNotices(refusals));

  function show() {
    const chosen = settings.values.data?.[0] ?? "";
    const listed = [...new Set(["", ...files, chosen])];
    fill(
      menu,
      listed.map((value) => h("option", { value, selected: value === chosen }, value || noFile)),
    );
  }

  function pick(path) {
    refuse([]);
    onPick(path);
  }

  async function list() {
    const found = await get("files");
    files = found.files;
    fill(
      note,
      !found.is_complete && t("The folder has more files than are listed. Upload yours, or start in a smaller folder."),
    );
    show();
  }

  async function send([file, ...others]) {
    if (!file) return;
    try {
      if (others.length) throw new Error(t("Upload one file at a time."));
      // A server that refuses in mid-upload looks to a browser like a broken connection.
      if (file.size > setup.upload_limit) {
        throw new Error(
          `The file is over the upload limit of ${size(setup.upload_limit)}.\nCopy it into the working folder and pick it from the list, or raise --max-upload-size.`,
        );
      }
      const bar = h("progress", { value: 0, "aria-label": t("Uploading…") });
      fill(status, bar, h("small", t("Uploading…")));
      pick(await upload(file, (share) => (bar.value = share)));
      await list();
    } catch (error) {
      refuse(refusalsOf(error));
    } finally {
      chooser.value = "";
    }
  }

  const dragging = (isOver) => (event) => {
    event.preventDefault();
    zone.classList.toggle("over", isOver);
    if (event.type === "drop") send(event.dataTransfer.files);
  };
  const zone = h(
    ".drop",
    { ondragover: dragging(true), ondragleave: dragging(false), ondrop: dragging(false) },
    button(t("Upload a file"), () => chooser.click()),
    h(
      "small",
      t(
        "or drop it here: Excel, CSV, JSON, Parquet or text, up to {0}",
        size(setup.upload_limit).replace(".00", "").replace(" ", "\u00a0"),
      ),
    ),
    chooser,
  );
  const picking = h(".field", h("label", { for: id }, t("Or pick one from the working folder")), menu, note);
  show();
  list().catch((error) => refuse(refusalsOf(error)));
  return { element: h(".stack", { "data-option": "data" }, h(".columns", zone, picking), status), show, refuse };
}
