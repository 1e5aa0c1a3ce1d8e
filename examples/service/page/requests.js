// Requests to the service.

const PATIENCE_MS = 30_000;

async function request(path, options) {
  const send = (target, init) => fetch(target, { ...init, signal: AbortSignal.timeout(PATIENCE_MS) });
  const response = await send(path, options);
  if (response.status !== 401) return response;
  await send("/"); // the cookie has gone, and this sets a new one
  return send(path, options);
}

export async function get(path, missing) {
  const response = await request(path);
  if (response.status === 404) return missing;
  if (!response.ok) throw new Error(`${path}: ${response.status}`);
  return response.json();
}

/** Gives the response, or `null` if none came. */
export function post(path, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return request(path, options).catch(() => null);
}

/** Wraps `read` so that its calls never overlap, and an old answer never replaces a newer one. */
export function oneAtATime(read) {
  let reading = Promise.resolve();
  let isQueued = false;
  return () => {
    if (isQueued) return reading;
    isQueued = true;
    reading = reading.then(() => {
      isQueued = false;
      return read();
    });
    return reading;
  };
}
