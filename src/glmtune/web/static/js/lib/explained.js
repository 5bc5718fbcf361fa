// Turn a command's message, which was written for a terminal, into one for the page.

import { describeOption, message } from "./i18n.js";
import { setup } from "./settings.js";

const OPTIONS = new Map(Object.values(setup.forms).flatMap((form) => form.map((field) => [field.name, field])));
// The first two kinds are matched only to be left alone: the user's own text in quotes, and a command to type.
const FLAG = /(?<!\w)'[^'\n]*'|glmtune [a-z]+ --[a-z-]+|(?<![\w/.-])--([a-z][a-z0-9-]*)/g;
const SPACE_IN_CHINESE = /(?<=\p{sc=Han}) (?=“)|(?<=”) (?=\p{sc=Han})/gu;

/** A path as seen from the working folder. */
export const nearby = (text) => String(text).replaceAll(`${setup.folder}/`, "").replaceAll(`${setup.folder}\\`, "");

/** Translate a message, and call each option by the label that its field has in the form of `command`. */
export function explained(text, command = "train") {
  const label = (whole, flag) => {
    const field = OPTIONS.get(flag?.replaceAll("-", "_"));
    return field ? `“${describeOption(command, field).label}”` : whole;
  };
  return message(nearby(text)).replace(FLAG, label).replace(SPACE_IN_CHINESE, "");
}
