// The page's language. English is the key and the fallback, so a new option or message needs no translation to work.

const STORED = "glmtune-language";
export const language = localStorage.getItem(STORED) ?? (navigator.language.startsWith("zh") ? "zh" : "en");

const load = async (name) => (await fetch(`locales/${name}.json`)).json();
const [english, messages, own, texts] = await Promise.all([
  load("en/options"),
  load(`${language}/messages`), // The English ones reword remedies that were written for a terminal.
  ...["options", "page"].map((name) => (language === "en" ? {} : load(`${language}/${name}`))),
]);

export function switchLanguage() {
  localStorage.setItem(STORED, language === "zh" ? "en" : "zh");
  location.reload();
}

const filled = (template, values) => template.replace(/\{(\d)\}/g, (_, number) => values[number]);
const entry = (table, key) => (Object.hasOwn(table ?? {}, key) ? table[key] : undefined);

/** Translate the page's own text, and put `values` in the place of {0}, {1} and so on. */
export const t = (text, ...values) => filled(entry(texts, text) ?? text, values);

/** The name that `section` of the options' catalogue has for a group, a metric or the like. */
export const named = (section, key) => entry(own[section], key) ?? entry(english[section], key) ?? spelt(key);

const spelt = (key) => key[0].toUpperCase() + key.slice(1).replaceAll("_", " ");

/** An option's label and help. An entry "export.output" overrides "output" for that command. */
export function describeOption(command, { name, help }) {
  const find = ({ options }) => entry(options, `${command}.${name}`) ?? entry(options, name);
  const [label, ownHelp] = find(own) ?? find(english) ?? [];
  return { label: label ?? spelt(name), help: ownHelp ?? help };
}

export function choiceLabel(option, value) {
  const key = `${option}.${value}`;
  return entry(own.choices, key) ?? entry(english.choices, key) ?? value;
}

// The longest first, since a short pattern may also match the message of a longer one.
const patterns = Object.entries(messages)
  .sort(([first], [second]) => second.length - first.length)
  .map(([source, translation]) => {
    const escaped = source.replace(/[.*+?^$()|[\]\\]/g, "\\$&").replace(/\{\d\}/g, "(.*?)");
    return [new RegExp(`^${escaped}$`), translation];
  });

/** Translate a command's message line by line, where the catalogue has its pattern. Lines it lacks stay English. */
export function message(text) {
  return String(text).replace(/\S.*/g, (line) => {
    for (const [pattern, translation] of line.length < 1000 ? patterns : []) {
      const match = pattern.exec(line);
      // <0> in a translation is a part that is a message itself. {0} is the user's text, and is left alone.
      if (match)
        return translation.replace(/\{(\d)\}|<(\d)>/g, (_, at, inner) =>
          at ? match[+at + 1] : message(match[+inner + 1]),
        );
    }
    return line;
  });
}
