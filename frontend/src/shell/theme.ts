const KEY = "agentkit.theme";
const THEMES = ["system", "light", "dark"] as const;

export type Theme = (typeof THEMES)[number];

export function storedTheme(): Theme {
  return THEMES.find((theme) => theme === localStorage.getItem(KEY)) ?? "system";
}

export function applyTheme(theme: Theme): void {
  document.documentElement.dataset.theme = theme;
}

/** Switch to the theme after this one, remember it, and return it. */
export function switchTheme(theme: Theme): Theme {
  const next = THEMES[THEMES.indexOf(theme) + 1] ?? "system";
  localStorage.setItem(KEY, next);
  applyTheme(next);
  return next;
}
