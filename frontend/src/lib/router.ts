// A view's address is in the fragment, so the console works under any path and any proxy.
import { useEffect, useState } from "preact/hooks";
import { type Query, toSearch } from "../api/client";

export interface Route {
  area: string;
  /** The run, item or agent that the address names, if any. */
  id: string | null;
  query: URLSearchParams;
}

export function href(area: string, id?: string | null, query: Query = {}): string {
  return `#/${area}${id ? `/${encodeURIComponent(id)}` : ""}${toSearch(query)}`;
}

export function navigate(address: string, { replace = false } = {}): void {
  if (replace) location.replace(address);
  else location.assign(address);
}

function decode(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function currentRoute(): Route {
  const [, area, id, search] = /^#?\/?([^/?]*)\/?([^?]*)\??(.*)/s.exec(location.hash) ?? [];
  return { area: area || "inbox", id: id ? decode(id) : null, query: new URLSearchParams(search) };
}

export function useRoute(): Route {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    const update = () => setRoute(currentRoute());
    update();
    addEventListener("hashchange", update);
    return () => removeEventListener("hashchange", update);
  }, []);
  return route;
}

export function useTitle(title: string): void {
  useEffect(() => {
    document.title = `${title} · agentkit`;
  }, [title]);
}
