// The token is kept for as long as the tab is open. A new tab gets it from the open ones.

const KEY = `agentkit.token:${location.pathname}`;
const ANSWER_TIME = 150;
const tabs = new BroadcastChannel(KEY);

type Message = { type: "ask" } | { type: "token"; token: string } | { type: "sign-out" };

export function getToken(): string | null {
  return sessionStorage.getItem(KEY);
}

export function setToken(token: string): void {
  sessionStorage.setItem(KEY, token);
}

/** Forget the token in every tab, and with it everything that the tabs show. */
export function signOut(): void {
  tabs.postMessage({ type: "sign-out" });
  forget();
}

function forget(): void {
  sessionStorage.removeItem(KEY);
  location.reload();
}

/** Take the token out of a link that ends in `#token=...`. Return whether there was one. */
export function takeTokenFromAddress(): boolean {
  const token = /^#token=(.*)/.exec(location.hash)?.[1];
  if (token === undefined) return false;
  history.replaceState(null, "", `${location.pathname}#/inbox`);
  setToken(new URLSearchParams(`t=${token.replaceAll("+", "%2B")}`).get("t") ?? "");
  return true;
}

/** Start to share the token with other tabs, and wait briefly for theirs if this one has none. */
export function shareTokenWithOtherTabs(): Promise<void> {
  return new Promise((done) => {
    tabs.onmessage = ({ data }: MessageEvent<Message>) => {
      const token = getToken();
      if (data.type === "sign-out") forget();
      else if (data.type === "ask" && token) tabs.postMessage({ type: "token", token });
      else if (data.type === "token" && !token) {
        setToken(data.token);
        done();
      }
    };
    if (getToken()) return done();
    tabs.postMessage({ type: "ask" });
    setTimeout(done, ANSWER_TIME);
  });
}
