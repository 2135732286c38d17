const PATHS = {
  inbox: "M3 13h5l1.5 3h5l1.5-3h5M3 13l3-8h12l3 8v6H3z",
  runs: "M4 6h9M8 12h12M6 18h9",
  chat: "M4 5h16v11H10l-4 4v-4H4z",
  agents: "M6 8h12a2 2 0 0 1 2 2v9H4v-9a2 2 0 0 1 2-2zM12 8V4M9 13v1M15 13v1",
  usage: "M5 20v-7M12 20V4M19 20V9",
  check: "m5 12.5 4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6 6 18",
  alert: "M12 4 2.5 20h19zM12 10v4M12 17v.1",
  clock: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18zM12 7v5l3 2",
  back: "m14 6-6 6 6 6",
  forward: "m10 6 6 6-6 6",
  plus: "M12 5v14M5 12h14",
  send: "M12 19V5M6 11l6-6 6 6",
  file: "M6 3h8l4 4v14H6zM14 3v4h4",
  tool: "m8 8-4 4 4 4M16 8l4 4-4 4",
  route: "M5 4v6a4 4 0 0 0 4 4h10M15 10l4 4-4 4",
  theme: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18zM12 3v18M12 9l5-4M12 15l8-6",
  exit: "M10 4H5v16h5M15 8l4 4-4 4M19 12H10",
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class="icon" viewBox="0 0 24 24" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}
