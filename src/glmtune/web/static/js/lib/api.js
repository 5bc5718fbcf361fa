// Talk to the server, and keep trying while it is away.

/** The server or a job refused. `refusals` lists each mistake's `message`, with its `option` if that is known. */
export class Refused extends Error {
  constructor({ refusals, needs_consent: needsConsent = false }) {
    super(refusals.map((each) => each.message).join("\n"));
    Object.assign(this, { refusals, needsConsent });
  }
}

export class Offline extends Error {}

/** Tells of each request's fate in a "change" event, whose detail is "online", "offline" or "expired". */
export const connection = new EventTarget();
const report = (detail) => connection.dispatchEvent(new CustomEvent("change", { detail }));

export function address(path, query = {}) {
  return `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value != null))}`;
}

export async function request(method, path, query, body, signal) {
  const content = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(address(`api/${path}`, query), { method, signal, ...content }).catch((error) => {
    if (error.name === "AbortError") throw error;
  });
  report(!response ? "offline" : response.status === 401 ? "expired" : "online");
  if (!response || response.status === 401) throw new Offline("The page has lost its connection to glmtune.");
  if (!response.ok) throw refusal(response.status, await response.text());
  return response;
}

export const get = async (path, query) => (await request("GET", path, query)).json();
export const post = async (path, query, body) => (await request("POST", path, query, body)).json();

/** Upload a file, calling `onProgress` with the share that is sent. `fetch` cannot tell that. */
export function upload(file, onProgress) {
  return new Promise((resolve, reject) => {
    const sending = new XMLHttpRequest();
    sending.open("PUT", address("api/uploads", { name: file.name }));
    sending.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    sending.onerror = () => reject(new Offline("The page has lost its connection to glmtune."));
    sending.onload = () => {
      if (sending.status === 200) resolve(JSON.parse(sending.response).path);
      else reject(refusal(sending.status, sending.response));
    };
    sending.send(file);
  });
}

function refusal(status, text) {
  const isOurs = text.startsWith('{"refusals"');
  return new Refused(isOurs ? JSON.parse(text) : { refusals: [{ message: `HTTP ${status}: ${text}` }] });
}

/** The refusals of any error, for showing. */
export const refusalsOf = (error) => error.refusals ?? [{ message: error.message }];

/** Call `look` until it returns something or `signal` aborts. A lost connection only delays it. */
export async function poll(signal, look, milliseconds = 1000) {
  while (!signal.aborted) {
    try {
      const found = await look();
      if (found) return signal.aborted ? undefined : found;
    } catch (error) {
      if (!(error instanceof Offline)) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
  return undefined;
}
